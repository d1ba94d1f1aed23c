"""Adam on the masked pixels of images."""

from collections.abc import Callable

import torch
from torch import Tensor

from fbftl_flwr.images.blanking import blur

SQUARE_DECAY = 0.9


class PixelAdam:
    """Keeps `pixels` in [0, 1]. Its step falls linearly from `step_size` to zero.

    With `smoothing`, it tunes a change that reaches the image through a blur of that radius.
    """

    def __init__(
        self,
        start: Tensor,
        mask: Tensor,
        steps: int,
        step_size: float,
        *,
        momentum: float = 0.5,
        smoothing: float = 0.0,
    ) -> None:
        self.pixels, self.mask = start.clone(), mask
        self.steps, self.step_size, self.done = steps, step_size, 0
        self.momentum, self.smoothing = momentum, smoothing
        self.mean, self.square = torch.zeros_like(start), torch.zeros_like(start)

    def step(self, gradient: Tensor) -> None:
        rate = self.step_size * (1 - self.done / self.steps)
        self.done += 1
        gradient = self._smoothed(gradient * self.mask)
        self.mean.lerp_(gradient, 1 - self.momentum)
        self.square.lerp_(gradient.square(), 1 - SQUARE_DECAY)
        scale = (self.square / (1 - SQUARE_DECAY**self.done)).sqrt_().add_(1e-12)
        change = rate / (1 - self.momentum**self.done) * self.mean / scale
        self.pixels = (self.pixels.detach() - self._smoothed(change)).clamp_(0, 1)

    def _smoothed(self, values: Tensor) -> Tensor:
        return blur(values, self.smoothing) * self.mask if self.smoothing else values

    def keep(self, chosen: Tensor) -> None:
        """Go on with these images only."""
        self.pixels, self.mask = self.pixels[chosen], self.mask[chosen]
        self.mean, self.square = self.mean[chosen], self.square[chosen]


def descend(
    loss: Callable[[Tensor], Tensor], start: Tensor, mask: Tensor, steps: int, step_size: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The tuned images, with their first and last losses."""
    adam, losses = PixelAdam(start, mask, steps, step_size), []
    for _ in range(steps):
        with torch.enable_grad():
            values = loss(adam.pixels.requires_grad_())
            (gradient,) = torch.autograd.grad(values.sum(), adam.pixels)
        losses.append(values.detach())
        adam.step(gradient)
    return adam.pixels, losses[0], losses[-1]
