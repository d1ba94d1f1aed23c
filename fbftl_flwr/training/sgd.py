"""The one optimiser of all training."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn


class Sgd:
    """SGD with Nesterov momentum and a clipped gradient.

    `torch.optim` takes seconds to import and, on a small head, more time a step than the sums.
    """

    def __init__(
        self,
        trained: nn.Module | Sequence[Tensor],
        *,
        max_norm: float,
        momentum: float = 0.0,
        decay: float = 0.0,
    ) -> None:
        if isinstance(trained, nn.Module):
            trained = [p for p in trained.parameters() if p.requires_grad]
        self.parameters: list[Tensor] = list(trained)
        self.max_norm, self.momentum, self.decay = max_norm, momentum, decay
        self.velocity = [torch.zeros_like(p) for p in self.parameters] if momentum else []

    def step(self, loss: Tensor, rate: float, masks: Sequence[Tensor] = ()) -> None:
        """Descend `loss`. Coordinates where `masks` are zero do not move."""
        self.step_on_sum([loss], rate, masks)

    def step_on_sum(self, losses: Iterable[Tensor], rate: float, masks: Sequence[Tensor]) -> None:
        """Each loss is differentiated, and its activations freed, before the next is made."""
        each = (torch.autograd.grad(own, self.parameters, materialize_grads=True) for own in losses)
        gradients = list(next(each))
        for more in each:
            torch._foreach_add_(gradients, more)
        with torch.no_grad():
            self.clip(gradients)
            self.descend(gradients, rate, masks)

    def clip(self, gradients: list[Tensor]) -> None:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if norm.is_cuda or norm.item() > self.max_norm:  # On a GPU, asking costs more than scaling.
            torch._foreach_mul_(gradients, (self.max_norm / norm).clamp(max=1))

    def descend(self, gradients: list[Tensor], rate: float, masks: Sequence[Tensor]) -> None:
        if self.decay:
            torch._foreach_add_(gradients, self.parameters, alpha=self.decay)
        if masks:
            torch._foreach_mul_(gradients, list(masks))
        if self.momentum:
            torch._foreach_mul_(self.velocity, self.momentum)
            torch._foreach_add_(self.velocity, gradients)
            torch._foreach_add_(gradients, self.velocity, alpha=self.momentum)
        torch._foreach_add_(self.parameters, gradients, alpha=-rate)
