"""Where the holes lie, and which patches they hide."""

import math

import torch
from torch import Tensor

from fbftl_flwr.images.squares import square_sums, squares


def grid_of_holes(patch: int, grid: int, height: int, width: int) -> Tensor:
    """The smallest squares, at most `grid` to a side, such that any patch lies within one."""
    stride = math.ceil((max(height, width) - patch + 1) / grid)
    side = patch + stride - 1
    tops, lefts = (
        (stride * torch.arange(grid)).clamp(max=max(0, length - side)).unique()
        for length in (height, width)
    )
    corners = torch.cartesian_prod(tops, lefts)
    return squares(corners[:, 0], corners[:, 1], side, height, width)


def hiding_squares(holes: Tensor, side: int) -> Tensor:
    """Whether each view hides the whole square at each position: (positions, views)."""
    return (square_sums(~holes, side) == 0).flatten(1).T


def hiding_masks(holes: Tensor, masks: Tensor) -> Tensor:
    """Whether each view hides the whole of each mask: (masks, views)."""
    return masks.flatten(1).float() @ (~holes).flatten(1).float().T == 0
