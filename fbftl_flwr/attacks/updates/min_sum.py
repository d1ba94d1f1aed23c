"""Min-Sum (Shejwalkar and Houmansadr 2021), in closed form."""

from dataclasses import dataclass

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import AttackRound, length
from fbftl_flwr.attacks.updates.directions import Direction, against, direction_setting
from fbftl_flwr.methods.description import About, Method


@dataclass(frozen=True)
class MinSum(Method):
    """As in the authors' code, the bound is the smallest sum that an honest update has."""

    about = About(
        "min-sum",
        "Keeps its summed squared distance to the honest updates as low as any of theirs.",
        source="Shejwalkar and Houmansadr 2021",
        assumes="Attackers collude.",
        excludes=("attack.name",),
    )

    direction: Direction = direction_setting()

    def craft(self, seen: AttackRound) -> Floats:
        nearest = min(length(row - seen.mean) for row in seen.honest)
        return seen.mean + nearest * against(seen, self.direction)
