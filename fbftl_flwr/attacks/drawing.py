"""Drawing shapes and noise. Sizes are for 32 pixels, and grow in whole multiples above that."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fbftl_flwr.images.squares import size_scale


def paint(pixels: Tensor, art: Sequence[str], top: int, left: int, opacity: float = 1.0) -> Tensor:
    """Draw `art`: "#" is white, "o" black and " " clear. Negative offsets count from the end."""
    scale = size_scale(pixels.shape[-1])
    codes = torch.tensor([[" o#".index(mark) for mark in row] for row in art], device=pixels.device)
    codes = codes.repeat_interleave(scale, 0).repeat_interleave(scale, 1)
    painted = pixels.clone()
    region = painted[..., top * scale :, left * scale :][..., : len(codes), : codes.shape[1]]
    codes = codes[: region.shape[-2], : region.shape[-1]]
    region.lerp_((codes == 2).to(pixels.dtype), opacity * (codes > 0).to(pixels.dtype))
    return painted


def gaussian_noise(like: Tensor, rng: np.random.Generator) -> Tensor:
    noise = rng.normal(0.5, 0.25, like.shape).clip(0, 1)
    return torch.from_numpy(noise).to(like)
