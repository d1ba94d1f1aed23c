"""The directions in which Min-Max and Min-Sum leave the honest mean."""

from typing import Any, Literal

import numpy as np

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import AttackRound, unit
from fbftl_flwr.methods.description import setting

Direction = Literal["mean", "sign", "deviation"]


def direction_setting() -> Any:
    return setting(
        "mean", "Attackers move against the honest mean, its signs, or its standard deviations."
    )


def against(seen: AttackRound, direction: Direction) -> Floats:
    """A unit vector."""
    if direction == "deviation":
        return -unit(seen.deviation)
    return -unit(seen.mean if direction == "mean" else np.sign(seen.mean))
