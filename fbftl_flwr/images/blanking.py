"""Blurring images, and painting over parts of them."""

import torch
from torch import Tensor


def blank(pixels: Tensor, mask: Tensor) -> Tensor:
    """Paint over the masked pixels with the colours around them; a flat grey would favour
    whichever class is greyest."""
    kept, radius = 1 - mask.float(), pixels.shape[-1] / 12
    fill = (blur(pixels * kept, radius) + 0.5e-4) / (blur(kept, radius) + 1e-4)
    return torch.lerp(fill, pixels, kept)


def blur(pixels: Tensor, radius: float) -> Tensor:
    """A Gaussian blur of square images, renormalised at the edges."""
    places = torch.arange(pixels.shape[-1], device=pixels.device)
    exponents = -((places[:, None] - places) / radius).square() / 2
    # Tinier weights would be denormal numbers, which a CPU multiplies slowly.
    weights = exponents.clamp(min=-20).softmax(dim=1)
    with torch.autocast(pixels.device.type, enabled=False):
        return weights @ pixels @ weights.T
