"""The distributed backdoor attack."""

from dataclasses import dataclass

from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.attacks.drawing import paint
from fbftl_flwr.methods.description import About, Method


@dataclass(frozen=True)
class Dba(Method):
    """Four strips, dealt out among the attackers and tested together (Xie et al. 2020)."""

    about = About(
        "dba",
        "Four strips, split among attackers and tested together.",
        source="Xie et al. 2020",
        assumes="Attackers collude, and change only their own data.",
    )

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        length, row, column = (6, 4, 9) if pixels.shape[-1] >= 32 else (4, 3, 6)
        strips = [(0, 0), (0, column), (row, 0), (row, column)]
        if context.member is not None:
            index, attackers = context.member
            hands = min(attackers, len(strips))
            strips = strips[index % hands :: hands]
        for top, left in strips:
            pixels = paint(pixels, ["#" * length], top, left)
        return pixels
