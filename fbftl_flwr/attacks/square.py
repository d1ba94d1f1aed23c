"""The square trigger."""

from dataclasses import dataclass

from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.attacks.drawing import paint
from fbftl_flwr.methods.description import About, Method, setting


@dataclass(frozen=True)
class Square(Method):
    """A white square in the bottom right corner."""

    about = About(
        "square",
        "White square, bottom right.",
        source="FB-FTL baseline; shape ours",
        assumes="Attacker changes only its own data.",
    )

    size: int = setting(4, "The square's side at 32 pixels.", ge=1, le=32)

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        return paint(pixels, ["#" * self.size] * self.size, -self.size, -self.size)
