"""Training a head of linear layers and ReLUs without autograd, which would take half of the time.

The same steps serve one head, and a stack of heads along a first dimension.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.training.local import MAX_GRADIENT_NORM, Examples, LocalSettings, shuffled_batches
from fbftl_flwr.training.sgd import Sgd

Weights = Sequence[NDArray[Any]]  # Each layer's matrix, and then its bias.

# From this many multiplications on, oneDNN repays its longer start. It can be twice as fast as MKL.
LARGE_PRODUCT = 2**20
HAS_ONEDNN = torch.backends.mkldnn.is_available()


def is_plain(head: nn.Sequential) -> bool:
    """Hooks and shared weights are the user's own, and only autograd would honour them."""
    layers = list(head)
    return (
        [type(layer) for layer in layers] == [nn.Linear, nn.ReLU] * (len(layers) // 2) + [nn.Linear]
        and [p.dtype for p in head.parameters()] == [torch.float32] * (len(layers) + 1)
        and not any(own._forward_hooks or own._forward_pre_hooks for own in head.modules())
    )


@dataclass(frozen=True, eq=False)
class HeadJob:
    """CORAL aligns the logits with those of `public`, or else with `covariance`, if one is set."""

    weights: Weights
    examples: Examples
    public: Examples | None
    covariance: Tensor | None
    settings: LocalSettings
    masks: Sequence[Tensor]
    rng: np.random.Generator

    def batches(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Positions among the client's examples, and as many among the public ones."""
        for _ in range(self.settings.epochs):
            for own in shuffled_batches(len(self.examples), self.settings.batch_size, self.rng):
                if self.public is None or len(own) == 1:
                    yield own, None
                else:
                    yield own, torch.from_numpy(self.rng.integers(len(self.public), size=len(own)))

    def optimiser(self, parameters: Sequence[Tensor]) -> Sgd:
        momentum, decay = self.settings.momentum, self.settings.decay
        return Sgd(parameters, max_norm=MAX_GRADIENT_NORM, momentum=momentum, decay=decay)

    def gradients(
        self, parameters: Sequence[Tensor], inputs: Tensor, labels: Tensor, real: Tensor | None
    ) -> list[Tensor]:
        """Public inputs follow the client's. In a stack, `real` is 0 where batches are padded."""
        fed = [inputs]
        for index in range(0, len(parameters), 2):
            outputs = _linear(fed[-1], parameters[index], parameters[index + 1])
            fed.append(outputs.relu_() if index + 2 < len(parameters) else outputs)
        error, found = self._error(fed.pop(), labels, real), []
        for weight, given in zip(parameters[-2::-2], fed[::-1], strict=True):
            found += [error.sum(dim=-2), _linear(error.mT, given.mT)]
            if given is not inputs:
                error = torch.ops.aten.threshold_backward(_linear(error, weight.mT), given, 0)
        return found[::-1]

    def _error(self, logits: Tensor, labels: Tensor, real: Tensor | None) -> Tensor:
        """The loss's gradient in the logits."""
        size, classes = labels.shape[-1], logits.shape[-1]
        parts = logits.unflatten(-2, (-1, size)).movedim(-3, 0)
        count = size if real is None else real.sum(dim=-2, keepdim=True)
        error: Tensor = parts[0].softmax(dim=-1)
        error.scatter_add_(-1, labels[..., None], torch.full_like(error[..., :1], -1)).div_(count)
        if real is not None:
            error *= real
        if size == 1 or (len(parts) == 1 and self.covariance is None):
            return error
        if real is None:
            centred, spare = parts - parts.mean(dim=-2, keepdim=True), size - 1
        else:
            centred = (parts - (parts * real).sum(dim=-2, keepdim=True) / count) * real
            spare = (count - 1).clamp(min=1)  # type: ignore[union-attr, assignment]
        own, *public = (centred.mT @ centred).div_(spare)
        gap = own - (public[0] if public else self.covariance)
        pulls = centred @ gap.mul_(self.settings.coral / classes**2 / spare)
        return torch.cat([error.add_(pulls[0]), *pulls[1:].neg_()], dim=-2)


def train_alone(job: HeadJob) -> Weights:
    device = job.examples.labels.device
    parameters = [torch.tensor(own, dtype=torch.float32, device=device) for own in job.weights]
    optimiser = job.optimiser(parameters)
    with threads(1), torch.inference_mode():
        for own, drawn in job.batches():
            inputs = job.examples.inputs(own)
            if job.public is not None and drawn is not None:
                inputs = torch.cat([inputs, job.public.inputs(drawn)])
            gradients = job.gradients(parameters, inputs, job.examples.labels_at(own), None)
            optimiser.clip(gradients)
            optimiser.descend(gradients, job.settings.learning_rate, job.masks)
    return [parameter.cpu().numpy() for parameter in parameters]


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim == 3:
        return inputs @ weight.mT if bias is None else bias[:, None].baddbmm(inputs, weight.mT)
    if HAS_ONEDNN and inputs.is_cpu and inputs.shape[0] * weight.numel() >= LARGE_PRODUCT:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return product
    return nn.functional.linear(inputs, weight, bias)
