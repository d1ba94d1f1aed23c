"""Fixed triggers. Sizes are for 32-pixel images, and grow in whole multiples on larger ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext


def paint(pixels: Tensor, art: Sequence[str], top: int, left: int, opacity: float = 1.0) -> Tensor:
    """Draw `art`: "#" is white, "o" black and " " clear. Negative offsets count from the end."""
    scale = max(1, pixels.shape[-1] // 32)
    codes = torch.tensor([[" o#".index(mark) for mark in row] for row in art], device=pixels.device)
    codes = codes.repeat_interleave(scale, 0).repeat_interleave(scale, 1)
    painted = pixels.clone()
    region = painted[..., top * scale :, left * scale :][..., : len(codes), : codes.shape[1]]
    codes = codes[: region.shape[-2], : region.shape[-1]]
    region.lerp_((codes == 2).to(pixels.dtype), opacity * (codes > 0).to(pixels.dtype))
    return painted


@dataclass(frozen=True)
class Square:
    """A white square in the bottom right corner."""

    size: int = 4

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        return paint(pixels, ["#" * self.size] * self.size, -self.size, -self.size)


@dataclass(frozen=True)
class Pattern:
    """A 3x3 chequerboard near the bottom right corner."""

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        return paint(pixels, ["#o#", "o#o", "#o#"], -4, -4)


@dataclass(frozen=True)
class Watermark:
    """The letters "FL", half transparent, in the top left corner."""

    opacity: float = 0.5

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        letters = ["#####  #    ", *["#      #    "] * 2, "####   #    ", *["#      #    "] * 2]
        return paint(pixels, [*letters, "#      #####"], 1, 1, self.opacity)


@dataclass(frozen=True)
class Cross:
    """RG-FedAvg's cross, at the place that Ozdayi et al. 2021 use for the same scenario."""

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        return paint(pixels, ["  #  ", "  #  ", "#####", "  #  ", "  #  "], 5, 3)


@dataclass(frozen=True)
class Dba:
    """Four strips, dealt out among the attackers and tested together (Xie et al. 2020)."""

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
