"""Square regions. Sizes are given for 32 pixels, and grow in whole multiples above that."""

import torch
import torch.nn.functional as F
from torch import Tensor


def size_scale(width: int) -> int:
    return max(1, width // 32)


def scaled_side(size: int, height: int, width: int) -> int:
    """A square's side in pixels."""
    return min(size * size_scale(width), height, width)


def squares(tops: Tensor, lefts: Tensor, side: int, height: int, width: int) -> Tensor:
    """A boolean mask for each top left corner, of shape (N, 1, H, W)."""
    rows, columns = (
        torch.arange(length, device=starts.device) - starts[:, None]
        for starts, length in ((tops, height), (lefts, width))
    )
    rows, columns = ((offsets >= 0) & (offsets < side) for offsets in (rows, columns))
    return rows[:, None, :, None] & columns[:, None, None, :]


def square_sums(maps: Tensor, side: int) -> Tensor:
    """For each top left corner of a square within the map, the sum of what it holds."""
    columns = F.avg_pool2d(maps.float(), (side, 1), 1, divisor_override=1)
    return F.avg_pool2d(columns, (1, side), 1, divisor_override=1)
