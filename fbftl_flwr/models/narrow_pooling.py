"""Max-pooling over few channels on a CPU, with the same values and gradients as PyTorch's.

PyTorch's kernel fills a vector register with channels, and takes those left over one at a time.
On LeNet's 6 channels that is a third of a training step, so the images stand in as more channels.
"""

from typing import Any

import torch
from torch import Tensor, nn

# Outside these limits, and in float32, the two copies cost what the kernel saves.
MOST_CHANNELS = 7
FEWEST_IMAGES = 32
SHORTEST_SIDE = 20


def widen_pooling(network: nn.Module) -> None:
    """In place, so only for a private copy."""
    for layer in network.modules():
        if type(layer) is nn.MaxPool2d and not layer.return_indices:
            layer.__class__ = WidenedMaxPool


class WidenedMaxPool(nn.MaxPool2d):
    def forward(self, input: Tensor) -> Tensor:
        pooled: Tensor
        if not _is_narrow(input):
            pooled = super().forward(input)
            return pooled
        count, channels, height, width = input.shape
        by_value = _Transposed.apply(input.permute(0, 2, 3, 1).view(count, -1))
        pooled = super().forward(by_value.view(1, height, width, -1).permute(0, 3, 1, 2))
        by_image: Tensor = _Transposed.apply(pooled.permute(0, 2, 3, 1).reshape(-1, count))
        return by_image.view(count, *pooled.shape[2:], channels).permute(0, 3, 1, 2)


def _is_narrow(maps: Tensor) -> bool:
    return (
        maps.is_cpu
        and (maps.dtype, maps.ndim) == (torch.bfloat16, 4)
        and 1 < maps.shape[1] <= MOST_CHANNELS
        and min(maps.shape[2:]) >= SHORTEST_SIDE
        and len(maps) >= FEWEST_IMAGES
        and maps.is_contiguous(memory_format=torch.channels_last)
    )


class _Transposed(torch.autograd.Function):
    """Autograd would hand back a strided gradient, which is far slower to copy than a matrix."""

    @staticmethod
    def forward(context: Any, matrix: Tensor) -> Tensor:
        return matrix.T.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient.T.contiguous()
