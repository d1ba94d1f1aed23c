"""Training a head of linear layers and ReLUs without autograd, which would take half of the time.

The same steps serve one head, and a stack of heads along a first dimension. They make few calls to
PyTorch, since each one hands the interpreter to another client's thread and must wait for it again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fbftl_flwr.runtime.compute import map_batches, threads
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.training.local import MAX_GRADIENT_NORM, Examples, LocalSettings, shuffled_batches
from fbftl_flwr.training.sgd import Sgd

Weights = Sequence[NDArray[Any]]  # Each layer's matrix, and then its bias.

# From this many multiplications on, oneDNN repays its longer start. It can be twice as fast as MKL.
LARGE_PRODUCT = 2**20
HAS_ONEDNN = torch.backends.mkldnn.is_available()
GATHERED_BATCHES = 8
SCORED_TOGETHER = 1024

_relu_backward = torch.ops.aten.threshold_backward.default


def is_plain(head: nn.Sequential) -> bool:
    """Only the module itself would honour hooks, shared weights or a `forward` of its own."""
    layers = list(head)
    return (
        type(head).forward is nn.Sequential.forward
        and [type(layer) for layer in layers]
        == [nn.Linear, nn.ReLU] * (len(layers) // 2) + [nn.Linear]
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

    def one_hot(self, labels: Tensor) -> Tensor:
        classes = torch.arange(len(self.weights[-1]), device=labels.device)
        return (labels[..., None] == classes).float()

    def optimiser(self, parameters: Sequence[Tensor]) -> Sgd:
        momentum, decay = self.settings.momentum, self.settings.decay
        return Sgd(parameters, max_norm=MAX_GRADIENT_NORM, momentum=momentum, decay=decay)

    def gradients(
        self, parameters: Sequence[Tensor], inputs: Tensor, targets: Tensor, real: Tensor | None
    ) -> list[Tensor]:
        """Public inputs follow the client's. In a stack, `real` is 0 where batches are padded."""
        fed = _outputs_of(parameters, inputs)
        error, found = self._error(fed.pop(), targets, real), []
        for weight, given in zip(parameters[-2::-2], fed[::-1], strict=True):
            found += [error.sum(dim=-2), _linear(error.mT, given.mT)]
            if given is not inputs:
                error = _relu_backward(_linear(error, weight.mT), given, 0)
        return found[::-1]

    def _error(self, logits: Tensor, targets: Tensor, real: Tensor | None) -> Tensor:
        """The loss's gradient in the logits. `targets` are one-hot."""
        size, classes = targets.shape[-2:]
        has_public = logits.shape[-2] > size
        count = size if real is None else real.sum(dim=-2, keepdim=True)
        error = (logits[..., :size, :] if has_public else logits).softmax(dim=-1)
        error.sub_(targets).div_(count)
        if real is not None:
            error *= real
        if size == 1 or (not has_public and self.covariance is None):
            return error
        parts = logits.unflatten(-2, (-1, size)).movedim(-3, 0)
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
        for inputs, targets in _gathered(job):
            gradients = job.gradients(parameters, inputs, targets, None)
            optimiser.clip(gradients)
            optimiser.descend(gradients, job.settings.learning_rate, job.masks)
    return [parameter.cpu().numpy() for parameter in parameters]


def _gathered(job: HeadJob) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's inputs and targets."""
    batches = job.batches()
    while several := list(islice(batches, GATHERED_BATCHES)):
        owns, draws = zip(*several, strict=True)
        chosen, sizes = torch.cat(owns), [len(own) for own in owns]
        inputs = job.examples.inputs(chosen).split(sizes)
        targets = job.one_hot(job.examples.labels_at(chosen)).split(sizes)
        for own, wanted, drawn in zip(inputs, targets, draws, strict=True):
            if job.public is None or drawn is None:
                yield own, wanted
            else:
                yield torch.cat([own, job.public.inputs(drawn)]), wanted


def logits_of(head: nn.Sequential, features: Tensor) -> Tensor:
    """A plain head's answers, in pieces whose activations stay in the processor's cache."""
    parameters = [parameter.detach() for parameter in head.parameters()]

    def logits(span: slice) -> Tensor:
        return _outputs_of(parameters, features[span])[-1]

    pieces = spans(len(features), SCORED_TOGETHER) or [slice(0, 0)]
    return torch.cat(map_batches(logits, pieces, features.device, "Scoring"))


def _outputs_of(parameters: Sequence[Tensor], inputs: Tensor) -> list[Tensor]:
    """The inputs, and what each layer hands on."""
    fed = [inputs]
    for index in range(0, len(parameters), 2):
        hidden = index + 2 < len(parameters)
        fed.append(_linear(fed[-1], parameters[index], parameters[index + 1], relu=hidden))
    return fed


def _linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False
) -> Tensor:
    if weight.ndim == 3:
        product = inputs @ weight.mT if bias is None else bias[:, None].baddbmm(inputs, weight.mT)
    elif HAS_ONEDNN and inputs.is_cpu and inputs.shape[0] * weight.numel() >= LARGE_PRODUCT:
        fused = torch.ops.mkldnn._linear_pointwise.default
        return cast(Tensor, fused(inputs, weight, bias, "relu" if relu else "none", [], ""))
    else:
        product = nn.functional.linear(inputs, weight, bias)
    return product.relu_() if relu else product
