"""The watermark trigger."""

from dataclasses import dataclass

from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.attacks.drawing import paint
from fbftl_flwr.methods.description import About, Method


@dataclass(frozen=True)
class Watermark(Method):
    """The letters "FL", half transparent, in the top left corner."""

    about = About(
        "watermark",
        "Half-transparent letters, top left.",
        source="FB-FTL baseline; shape ours",
        assumes="Attacker changes only its own data.",
    )

    opacity: float = 0.5

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        letters = ["#####  #    ", *["#      #    "] * 2, "####   #    ", *["#      #    "] * 2]
        return paint(pixels, [*letters, "#      #####"], 1, 1, self.opacity)
