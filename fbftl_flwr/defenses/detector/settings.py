"""The detector's settings, for the defences that use it."""

from typing import Any

from fbftl_flwr.methods.description import setting

STEPS, FALSE_ALARMS = 800, 0.03


def detector_steps() -> Any:
    help = "The detector's training steps. 0 leaves it out of the filter."
    return setting(STEPS, help, ge=0, le=1_000_000)
