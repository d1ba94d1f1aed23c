"""Scaling a model's adapters so that the default learning rate suits them."""

import torch
from torch import Tensor

from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.adapters import ADAPTER, adapted_layers
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.compute import threads

# Of the loss, in the direction of B in which it is largest. It was chosen on held-out texts and
# images: training was steady at 100 and at 240, and not at 1,900.
CURVATURE = 150.0
SAMPLES, ITERATIONS = 16, 4
NUDGE = 0.05  # Of the logits: small enough to be linear, and far above rounding.


def scale_adapters(model: TransferModel, public: Samples) -> None:
    """Scale A so that the curvature is `CURVATURE` times the square of `alpha / rank`.

    Models differ more than a hundredfold in it, so no one learning rate would suit them otherwise.
    """
    inputs = model.backbone.probe(SAMPLES, public.shape)
    if len(public):
        inputs = public[:SAMPLES].inputs(model.device)
    if (curvature := largest_curvature(model, inputs)) > 0:
        for layer in adapted_layers(model.backbone.network).values():
            factor = layer.scaling[ADAPTER] * (CURVATURE / curvature) ** 0.5
            layer.lora_A[ADAPTER].weight.data.mul_(factor)


def largest_curvature(model: TransferModel, inputs: Tensor) -> float:
    """Gauss-Newton's at B = 0, by power iteration. Classes are taken to be equally likely, since a
    fitted head is too sure of its own samples."""
    layers = adapted_layers(model.backbone.network).values()
    factors = [layer.lora_B[ADAPTER].weight for layer in layers]
    pieces = [inputs[piece] for piece in model.backbone.pieces(inputs)]

    def logits() -> Tensor:
        with torch.no_grad():
            return torch.cat([model(piece) for piece in pieces])

    def pulled_back(change: Tensor) -> list[Tensor]:
        """The gradient of the logits' part that lies along `change`."""
        change = change - change.mean(dim=1, keepdim=True)
        parts = (change / change.norm()).split([len(piece) for piece in pieces])
        with torch.enable_grad():
            each = [
                torch.autograd.grad((model(piece) * part).sum(), factors, materialize_grads=True)
                for piece, part in zip(pieces, parts, strict=True)
            ]
        return [torch.stack(own).sum(dim=0) for own in zip(*each, strict=True)]

    with threads(1):
        start, generator = logits(), torch.Generator().manual_seed(0)
        change = torch.randn(start.shape[1], generator=generator).to(start).expand_as(start)
        for left in reversed(range(ITERATIONS)):
            gradients = pulled_back(change)
            square = float(sum(own.square().sum() for own in gradients))
            if not left or not square > 0:
                break
            for factor, gradient in zip(factors, gradients, strict=True):
                factor.data.copy_(gradient * (NUDGE / square))
            change = logits() - start
            for factor in factors:
                factor.data.zero_()
    return square / start.numel()
