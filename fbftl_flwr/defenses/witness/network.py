"""The witness's network, in a form to train and in one whose arithmetic is exact.

A proof compares the witness's answers in different batches, processes and runtimes, where sums are
taken in different orders. So the deployed form keeps whole numbers between its layers, and weights
so coarse that float32 holds every partial sum exactly. No order of summing then changes a bit.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.disk.hashing import Arrays

SIDE = 32  # Larger images are shrunk to at most this, once the hole is cut.
LAYERS = ((32, 4, 2), (64, 3, 2), (64, 3, 1), (128, 3, 2), (128, 3, 1))  # Width, kernel, stride.
LARGEST = 255  # No layer is fed a number of greater size.
UNIT = 32  # The whole number that stands for 1, in activations and in logits.
# A sum may reach so many of its weights' steps. Counted in half steps, that is under 2 ** 24.
MOST_STEPS = 8_000_000


def cut(pixels: Tensor, holes: Tensor) -> Tensor:
    """Whole numbers that depend on no pixel in the hole, which one more channel marks. The rest is
    brought to one brightness and contrast.

    `holes` is boolean, with one channel. Both may have any leading dimensions that broadcast.
    """
    seen = torch.where(holes, 0.0, _rounded(pixels.float().clamp(0, 1) * 255))
    hidden = holes.expand_as(seen[..., :1, :, :]).flatten(0, -4).float()
    seen, hidden = shrunk(seen.flatten(0, -4)), shrunk(hidden, any_part=True)
    shown = 1 - hidden
    count = (seen.shape[1] * _total(shown)).clamp(min=1)
    centred = (seen - _quotient(_total(seen * shown), count)) * shown
    gain = _quotient(64.0 * UNIT, _quotient(_total(centred.abs()), count) + 2) / 64
    levelled = _rounded((centred * gain).clamp(-LARGEST, LARGEST))
    return torch.cat([levelled, 64 * hidden], dim=1).contiguous(memory_format=torch.channels_last)


def shrunk(values: Tensor, *, any_part: bool = False) -> Tensor:
    """Whole numbers at no more than `SIDE`: the mean of each block, or its largest value."""
    if (factor := math.ceil(max(values.shape[-2:]) / SIDE)) == 1:
        return values
    padded = F.pad(values, (0, -values.shape[-1] % factor, 0, -values.shape[-2] % factor))
    blocks = padded.unflatten(3, (-1, factor)).unflatten(2, (-1, factor))
    return blocks.amax(dim=(3, 5)) if any_part else _quotient(blocks.sum(dim=(3, 5)), factor**2)


class TrainableWitness(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.convolutions, self.norms = nn.ModuleList(), nn.ModuleList()
        inputs = channels + 1
        for width, kernel, stride in LAYERS:
            self.convolutions.append(nn.Conv2d(inputs, width, kernel, stride, 1, bias=False))
            self.norms.append(nn.BatchNorm2d(width))
            inputs = width
        self.head = nn.Linear(inputs, classes)

    def forward(self, views: Tensor) -> Tensor:
        values = views / UNIT
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            values = norm(convolution(values)).relu_()
        logits: Tensor = self.head(values.amax(dim=(2, 3)))
        return logits

    @torch.no_grad()
    def exact_arrays(self) -> Arrays:
        """What `Witness` is made from."""
        pairs: list[Any] = list(zip(self.convolutions.eval(), self.norms.eval(), strict=True))
        layers = [nn.utils.fuse_conv_bn_eval(*pair) for pair in pairs]
        arrays: Arrays = {}
        for index, layer in enumerate([*layers, self.head]):
            weight, bias = _coarsened(layer.weight.cpu(), UNIT * layer.bias.cpu())
            arrays |= {f"weights.{index}": weight.numpy(), f"biases.{index}": bias.numpy()}
        return arrays


class Witness(nn.Module):
    """From what `cut` gives to logits that are whole numbers, of which `UNIT` make one."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self.weights, self.biases = (
            nn.ParameterList(torch.tensor(arrays[f"{kind}.{i}"]) for i in range(len(LAYERS) + 1))
            for kind in ("weights", "biases")
        )
        self.requires_grad_(False)

    def forward(self, views: Tensor) -> Tensor:
        # A GPU may convolve by a transform, whose error in float64 is too small to reach a tie.
        values = views.double() if views.is_cuda else views
        for index, (_, _, stride) in enumerate(LAYERS):
            weight, bias = self.weights[index].to(values), self.biases[index].to(values)
            values = _rounded(F.conv2d(values, weight, bias, stride, 1).clamp(0, LARGEST))
        weight, bias = self.weights[-1].to(values), self.biases[-1].to(values)
        return _rounded(F.linear(values.amax(dim=(2, 3)), weight, bias)).float()


def _coarsened(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Multiples of a power of two for each output. Half a step more in the bias rules out ties."""
    rows = weight.double().flatten(1)
    reach = LARGEST * rows.abs().sum(dim=1) + bias.abs() + 1
    step = 2 ** (reach / MOST_STEPS).log2().ceil()
    rows = (rows / step[:, None]).round() * step[:, None]
    return rows.reshape(weight.shape).float(), (((bias / step).floor() + 0.5) * step).float()


def _rounded(values: Tensor) -> Tensor:
    """In place. The gradient passes as if nothing were rounded, so an attacker loses nothing."""
    if not values.requires_grad:
        return values.round_()
    values.detach().round_()
    return values


def _total(values: Tensor) -> Tensor:
    return values.sum(dim=(1, 2, 3), keepdim=True)


def _quotient(whole: Tensor | float, divisor: Tensor | int) -> Tensor:
    """Rounded. The quarter keeps it far enough from a tie that every way of dividing agrees."""
    return _rounded(torch.as_tensor((whole + 0.25) / divisor))
