"""Tuning pixels to lower a loss: the one optimiser of every trigger and patch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fbftl_flwr.images.blanking import blur

Amount = Tensor | float  # One for all images, or one for each.
SQUARE_DECAY = 0.9


class StepRule(Protocol):
    def change(self, gradient: Tensor, rate: Amount) -> Tensor:
        """What to subtract from the pixels."""


@dataclass
class Descent:
    pixels: Tensor
    rule: StepRule
    bounds: tuple[Tensor, Tensor] | tuple[float, float] = (0, 1)

    def descend(self, loss: Callable[[Tensor], Tensor], rate: Amount) -> Tensor:
        """Take one step, and return the losses from before it."""
        losses, gradient = loss_and_gradient(loss, self.pixels)
        self.step(gradient, rate)
        return losses

    def step(self, gradient: Tensor, rate: Amount) -> None:
        self.pixels = (self.pixels - self.rule.change(gradient, rate)).clamp_(*self.bounds)


def loss_and_gradient(loss: Callable[[Tensor], Tensor], pixels: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        losses = loss(pixels := pixels.detach().requires_grad_())
        return losses.detach(), torch.autograd.grad(losses.sum(), pixels)[0]


class Adam:
    """Within a mask. With `smoothing`, the change reaches the image through a blur that wide."""

    def __init__(self, mask: Tensor, *, momentum: float = 0.5, smoothing: float = 0.0) -> None:
        self.mask, self.momentum, self.smoothing, self.done = mask, momentum, smoothing, 0

    def change(self, gradient: Tensor, rate: Amount) -> Tensor:
        if not self.done:
            self.mean, self.square = (gradient.new_zeros(gradient.shape) for _ in range(2))
        self.done += 1
        gradient = self._smoothed(gradient * self.mask)
        self.mean.lerp_(gradient, 1 - self.momentum)
        self.square.lerp_(gradient.square(), 1 - SQUARE_DECAY)
        scale = (self.square / (1 - SQUARE_DECAY**self.done)).sqrt_().add_(1e-12)
        return self._smoothed(rate / (1 - self.momentum**self.done) * self.mean / scale)

    def keep(self, chosen: Tensor) -> None:
        """Go on with these images only."""
        self.mask, self.mean, self.square = (
            self.mask[chosen],
            self.mean[chosen],
            self.square[chosen],
        )

    def _smoothed(self, values: Tensor) -> Tensor:
        return blur(values, self.smoothing) * self.mask if self.smoothing else values


@dataclass
class Signed:
    """Steps of one size in every pixel, or of whatever `shape` makes of the direction."""

    shape: Callable[[Tensor], Tensor] = torch.sign
    momentum: float = 0.0
    velocity: Amount = 0.0

    def change(self, gradient: Tensor, rate: Amount) -> Tensor:
        self.velocity = direction = self.momentum * self.velocity + gradient
        return rate * self.shape(direction)
