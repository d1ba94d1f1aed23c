"""The cross trigger."""

from dataclasses import dataclass

from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.attacks.drawing import paint
from fbftl_flwr.methods.description import About, Method


@dataclass(frozen=True)
class Cross(Method):
    """RG-FedAvg's cross, at the place that Ozdayi et al. 2021 use for the same scenario."""

    about = About(
        "cross",
        "White 5x5 cross, top left.",
        source="Park et al. (RG-FedAvg); place ours",
        assumes="Attacker changes only its own data.",
    )

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        return paint(pixels, ["  #  ", "  #  ", "#####", "  #  ", "  #  "], 5, 3)
