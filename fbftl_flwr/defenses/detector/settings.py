"""The detector's settings, for the defences that use it."""

from typing import Any

from fbftl_flwr.methods.description import setting

STEPS, FALSE_ALARMS = 800, 0.03


def detector_steps() -> Any:
    help = "The detector's training steps. 0 leaves it out of the filter."
    return setting(STEPS, help, ge=0, le=1_000_000)


def false_alarms(only_with: dict[str, list[object]] | None = None) -> Any:
    help = "The share of clean images that the detector flags."
    return setting(FALSE_ALARMS, help, only_with=only_with, ge=0, le=0.5)
