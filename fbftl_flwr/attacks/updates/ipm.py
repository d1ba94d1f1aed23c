"""Inner product manipulation (Xie et al. 2020)."""

from dataclasses import dataclass

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import AttackRound
from fbftl_flwr.methods.description import About, Method, setting


@dataclass(frozen=True)
class Ipm(Method):
    about = About(
        "ipm",
        "All attackers send minus a multiple of the honest mean.",
        source="Xie et al. 2020",
        assumes="Attackers collude.",
        excludes=("attack.name",),
    )

    strength: float | None = setting(
        None, "The multiple. Unset, it is what turns the mean right round.", gt=0, le=1e6
    )

    def craft(self, seen: AttackRound) -> Floats:
        return -(self.strength or seen.reversing_factor) * seen.mean
