"""Gradient matching: how far an image's gradient points from that of the target class.

An image's distance is the sum, over weight tensors, of 1 - cosine.
"""

import copy
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.attacks.unfused import Unfused
from fbftl_flwr.images.descent import loss_and_gradient
from fbftl_flwr.models.transfer import TransferModel, copy_sharing
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.runtime.errors import InputError, brief, is_out_of_memory
from fbftl_flwr.training.reference import Reference

Distance = Callable[[Tensor], Tensor]


def head_matching(reference: Reference, target: int) -> Distance:
    """Each image's own gradient on the head, in closed form.

    For a linear layer it is the outer product of the output error d and the input a. Its cosine
    with the class's gradient G is d'Ga / (|d||a||G|), so a batch costs one pass each way.
    """
    head = reference.model.head
    require_linear_head(reference.model)
    features = reference.features(reference.public)[reference.public.labels == target]
    logits, inputs, outputs = _trace(head, features.clone().requires_grad_())
    errors = torch.autograd.grad(F.cross_entropy(logits.double(), _all(target, logits)), outputs)
    goals = [_unit(error.T @ a.detach()) for error, a in zip(errors, inputs, strict=True)]

    def distance(pixels: Tensor) -> Tensor:
        logits, inputs, outputs = _trace(head, reference.fast.backbone(pixels))
        errors = torch.autograd.grad(log_odds(logits, target).sum(), outputs, create_graph=True)
        cosines = [
            ((F.normalize(error, dim=1) @ goal) * F.normalize(a, dim=1)).sum(dim=1)
            for error, a, goal in zip(errors, inputs, goals, strict=True)
        ]
        return (1 - torch.stack(cosines)).sum(dim=0)

    return distance


def whole_matching(reference: Reference, target: int, *, by_image: bool) -> Distance:
    """The paper's reading: gradients of all parameters, by double backward in float32."""
    gradients = WeightGradients(reference.model, target)
    real = reference.public[reference.public.labels == target]
    totals = [torch.zeros_like(weight) for weight in gradients.weights]
    for span in spans(len(real), reference.model.backbone.chunk_size(real.shape, at_32_pixels=32)):
        found = gradients(real[span].pixels(reference.device), graph=False)
        torch._foreach_add_(totals, list(found))
    goals = [_unit(total) for total in totals]

    def of_batch(pixels: Tensor) -> Tensor:
        pairs = zip(gradients(pixels, graph=True), goals, strict=True)
        return torch.stack([1 - (_unit(own) * goal).sum() for own, goal in pairs]).sum()

    def distance(pixels: Tensor) -> Tensor:
        if by_image:
            return torch.stack([of_batch(image) for image in pixels.split(1)])
        return of_batch(pixels).expand(len(pixels))

    return distance


class WeightGradients:
    """Those of the loss for the target class, in every weight tensor."""

    def __init__(self, model: TransferModel, target: int) -> None:
        self.model, self.target = copy.deepcopy(model).eval().requires_grad_(True), target
        self.weights = [parameter for parameter in self.model.parameters() if parameter.ndim > 1]

    def __call__(self, pixels: Tensor, *, graph: bool) -> Sequence[Tensor]:
        with Unfused():
            logits = self.model(pixels)
        loss = F.cross_entropy(logits.double(), _all(self.target, logits), reduction="sum")
        return torch.autograd.grad(loss, self.weights, create_graph=graph, materialize_grads=True)


def require_linear_head(model: TransferModel) -> None:
    if not any(isinstance(layer, nn.Linear) for layer in model.head):
        raise InputError("attack.matching: this model has no linear head; choose cross-entropy")


def require_derivatives(model: TransferModel, pixels: Tensor, *, second: bool) -> None:
    """Refuse a model through which the search's gradient could not reach the pixels."""

    def slopes(own: Tensor) -> Tensor:
        found = WeightGradients(model, 0)(own, graph=True)
        return torch.stack([gradient.sum() for gradient in found])

    problem = "attack.name: fb-ftl needs the model's gradient in its pixels"
    try:
        loss_and_gradient(copy_sharing(model, dict(model.named_parameters())).eval(), pixels)
        problem = "attack.matching: this model has no second derivative, so choose head"
        if second:
            loss_and_gradient(slopes, pixels)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{problem} ({brief(error, 120)})") from error


def _trace(head: nn.Sequential, features: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The logits, and the input and output of each linear layer."""
    inputs, outputs = [], []
    for layer in head:
        before, features = features, layer(features)
        if isinstance(layer, nn.Linear):
            inputs.append(before)
            outputs.append(features)
    return features, inputs, outputs


def log_odds(logits: Tensor, target: int) -> Tensor:
    """Against the target. Its gradient points as cross-entropy's does, but never vanishes."""
    others = logits.index_fill(1, _all(target, logits)[:1], -torch.inf)
    return others.logsumexp(dim=1) - logits[:, target]


def _all(target: int, logits: Tensor) -> Tensor:
    return torch.full((len(logits),), target, device=logits.device)


def _unit(tensor: Tensor) -> Tensor:
    return tensor / tensor.norm().clamp_min(1e-20)  # type: ignore[no-any-return]
