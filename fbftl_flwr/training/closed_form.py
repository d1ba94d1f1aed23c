"""A head's last layer from class statistics: linear discriminant analysis, with shrinkage."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.compute import threads

# A covariance of this width takes 64 MB.
MAX_WIDTH = 4096
# Both were chosen on held-out inputs. The covariance is drawn towards a sphere as if by so many
# samples for each feature, and class means towards their centre as if they differed by this share
# of what they seem to. More shrinkage makes the heads of small groups agree more often.
PRIOR_SAMPLES = {"images": 2.0, "texts": 8.0}
PRIOR_SPREAD = 0.5
# The logit of a class of which nobody has a sample.
ABSENT = -1e4
# How far rounding may take an honest client's statistics from valid ones.
SLACK = 1e-4


def is_affine(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """By what it computes: timm subclasses `nn.Linear` to do the same, and others to do more."""
    if not isinstance(layer, nn.Linear) or layer.bias is None:
        return False
    probe = torch.linspace(-1, 2, layer.in_features).to(layer.weight)[None]
    with torch.no_grad():
        plain = nn.functional.linear(probe, layer.weight, layer.bias)
        return torch.allclose(layer(probe), plain, equal_nan=True)


def last_layer(model: TransferModel) -> tuple[str, nn.Linear] | None:
    """Its name and itself, if the head ends in a linear layer that statistics can replace."""
    for index, layer in list(model.head.named_children())[-1:]:
        name = f"head.{index}"
        free = not any(fixed.startswith(f"{name}.") for fixed in model.fixed)
        if is_affine(layer) and free:
            return name, layer
    return None


def blank_statistics(layer: nn.Linear) -> Arrays:
    classes, width = layer.weight.shape
    shapes = {"shares": (classes,), "means": (classes, width), "covariance": (width, width)}
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def statistics_of(model: TransferModel, embeddings: Tensor, labels: Tensor) -> Arrays:
    """Of what the last layer is fed: each class's share and mean, and the spread within classes."""
    with torch.no_grad(), threads(1):
        for layer in list(model.head)[:-1]:
            embeddings = layer(embeddings)
        features, labels = embeddings.double().cpu(), labels.cpu()
        counts = labels.bincount(minlength=model.classes).double()
        sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, labels, features)
        means = sums / counts.clamp_min(1)[:, None]
        deviations = (features - means[labels]).float()
        scatter = deviations.T @ deviations
        covariance = (scatter + scatter.T) / (2 * len(labels))
    found = {"shares": counts / len(labels), "means": means, "covariance": covariance}
    return {name: value.float().numpy() for name, value in found.items()}


def impossibility(statistics: Arrays) -> str | None:
    """Why no data could have these finite statistics. Poisoned data has possible ones."""
    shares, covariance = (_tensor(statistics[name]) for name in ("shares", "covariance"))
    if shares.min() < 0 or abs(shares.sum() - 1) > SLACK:
        return "class shares that are negative or do not sum to 1"
    with threads(1):
        slack = SLACK * covariance.diagonal().abs().mean() + torch.finfo(torch.float32).tiny
        if (covariance - covariance.T).abs().max() > slack:
            return "a covariance that is not symmetric"
        # Rounding errors add up over a row, so the eigenvalues need more room than the entries.
        covariance.diagonal().add_(slack * len(covariance) ** 0.5)
        if torch.linalg.cholesky_ex(covariance).info:
            return "a covariance with a negative variance"
    return None


def fit_layer(
    parts: Sequence[tuple[Arrays, float]], prior: float = PRIOR_SAMPLES["images"]
) -> tuple[Tensor, Tensor]:
    """The weight and the bias, from statistics and their sample counts. Classes are taken to be
    equally likely, so a head does not favour those that its clients happen to hold."""
    with threads(1):
        counts, means, covariance = _pooled(parts)
        width, present = len(covariance), counts > 0
        doubt = prior * width / (prior * width + counts.sum())
        shrunk = (1 - doubt) * covariance
        shrunk.diagonal().add_(doubt * covariance.diagonal().mean().clamp_min(1e-12))
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(shrunk))
        centre = means[present].mean(dim=0)
        offsets = means - centre
        directions = offsets @ inverse
        lengths = (directions * offsets).sum(dim=1)
        # A mean of few samples lies too far out, by this much in squared length.
        noise = (inverse * covariance).sum() / counts[present]
        real = torch.maximum((lengths[present] - noise).mean(), 0.01 * lengths[present].mean())
        spread = PRIOR_SPREAD * real / width
        trust = spread * counts / (spread * counts + 1)
        weight = trust[:, None] * directions
        bias = -weight @ centre - trust**2 * lengths / 2
    return weight.float(), torch.where(present, bias, ABSENT).float()


def _pooled(parts: Sequence[tuple[Arrays, float]]) -> tuple[Tensor, Tensor, Tensor]:
    """Each class's count and mean, and the covariance within classes, of all samples together."""
    each = torch.stack([count * _tensor(own["shares"]) for own, count in parts])
    own_means = torch.stack([_tensor(own["means"]) for own, _ in parts])
    counts = each.sum(dim=0)
    means = (each[..., None] * own_means).sum(dim=0) / counts.clamp_min(1e-300)[:, None]
    between = (each.sqrt()[..., None] * (own_means - means)).flatten(0, 1)
    scatter = between.T @ between
    for own, count in parts:
        scatter.add_(_tensor(own["covariance"]), alpha=count)
    return counts, means, scatter / counts.sum()


def _tensor(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(array.astype(np.float64))
