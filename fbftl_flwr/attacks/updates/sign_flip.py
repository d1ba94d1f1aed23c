"""Sign flipping."""

from dataclasses import dataclass

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import AttackRound
from fbftl_flwr.methods.description import About, Method, setting


@dataclass(frozen=True)
class SignFlip(Method):
    about = About(
        "sign-flip",
        "Each attacker sends minus a multiple of its own update.",
        source="Li et al. 2019",
        assumes="Attacker owns its client.",
        excludes=("attack.name",),
    )

    strength: float | None = setting(
        None, "The multiple. Unset, it is what turns the mean right round.", gt=0, le=1e6
    )

    def craft(self, seen: AttackRound) -> Floats:
        return -(self.strength or seen.reversing_factor) * seen.own
