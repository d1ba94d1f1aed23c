"""Where in an image FB-FTL and the adaptive attacker put their trigger."""

from typing import Any, Literal

import torch
from torch import Tensor

from fbftl_flwr.images.squares import scaled_side, square_sums, squares
from fbftl_flwr.methods.description import setting

Placement = Literal["gradcam", "corner", "corner-obfuscated", "best"]

# What is left of a position's promise once it has been tried. Its neighbours lose less.
AFTER_A_TRY = 0.7


def placement_setting() -> Any:
    return setting(
        "gradcam",
        "`gradcam`; `corner`; `corner-obfuscated`, with the Grad-CAM region changed too; or "
        "`best`, a square wherever the adaptive attacker does best.",
    )


def size_setting() -> Any:
    return setting(
        8,
        "The square patch's side at 32 pixels.",
        key="size",
        only_with={"attack.placement": ["corner", "corner-obfuscated", "best"]},
        ge=1,
        le=32,
    )


def placed(placement: Placement, size: int, region: Tensor) -> tuple[Tensor, Tensor]:
    """The trigger's pixels, and all that may change. `region` is Grad-CAM's."""
    if placement == "gradcam":
        return region, region
    side, corner = scaled_side(size, *region.shape[-2:]), torch.zeros_like(region)
    corner[..., -side:, -side:] = True
    return corner, corner | region if placement == "corner-obfuscated" else corner


class Positions:
    """Each image's positions of a square, by how far the gradient says that the loss could fall."""

    def __init__(self, pixels: Tensor, gradient: Tensor, size: int) -> None:
        self.height, self.width = pixels.shape[-2:]
        self.side = scaled_side(size, self.height, self.width)
        falls = torch.maximum(gradient * pixels, gradient * (pixels - 1)).sum(dim=1, keepdim=True)
        self.promise = square_sums(falls, self.side).flatten(1) + 1e-20

    def prefer(self, allowed: Tensor) -> None:
        """An image with no allowed position keeps them all."""
        self.promise *= allowed | ~allowed.any(dim=1, keepdim=True)

    def next_masks(self) -> Tensor:
        best, across = self.promise.argmax(dim=1), self.width - self.side + 1
        masks = squares(best // across, best % across, self.side, self.height, self.width)
        overlaps = square_sums(masks, self.side).flatten(1) / self.side**2
        self.promise *= 1 - (1 - AFTER_A_TRY) * overlaps
        return masks
