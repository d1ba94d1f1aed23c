"""The chequerboard trigger."""

from dataclasses import dataclass

from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.attacks.drawing import paint
from fbftl_flwr.methods.description import About, Method


@dataclass(frozen=True)
class Pattern(Method):
    """A 3x3 chequerboard near the bottom right corner."""

    about = About(
        "pattern",
        "3x3 chequerboard, bottom right.",
        source="FB-FTL baseline; shape ours",
        assumes="Attacker changes only its own data.",
    )

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        return paint(pixels, ["#o#", "o#o", "#o#"], -4, -4)
