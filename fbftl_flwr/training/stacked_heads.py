"""Training many clients' heads as one batch, which suits a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fbftl_flwr.runtime.gpu import upload
from fbftl_flwr.training.plain_head import HeadJob, Weights


@torch.no_grad()
def train_stacked(jobs: Sequence[HeadJob]) -> list[Weights]:
    """The jobs share their settings, their shapes and their public examples."""
    batches = {job: list(job.batches()) for job in jobs}
    # Longest first, so that the heads that still train are always the first few.
    ordered = sorted(jobs, key=lambda job: -len(batches[job]))
    first, device = ordered[0], jobs[0].examples.labels.device
    parts = [job.examples for job in ordered] + ([] if first.public is None else [first.public])
    inputs = torch.cat([part.inputs(torch.arange(len(part))) for part in parts])
    labels = torch.cat([part.labels for part in parts])
    starts = np.cumsum([0, *map(len, parts)])
    size = max(len(own) for job in jobs for own, _ in batches[job])
    # For each step and head: the rows of its own batch, and of the public one. Padding is -1.
    rows = np.full((len(batches[first]), len(jobs), 1 + (first.public is not None), size), -1)
    for head, job in enumerate(ordered):
        for step, (own, drawn) in enumerate(batches[job]):
            rows[step, head, 0, : len(own)] = starts[head] + own.numpy()
            if drawn is not None:
                rows[step, head, 1, : len(own)] = starts[-2] + drawn.numpy()
    index = upload(torch.from_numpy(rows), device)
    real, index = (index[:, :, 0, :, None] >= 0).float(), index.clamp(min=0).flatten(2)
    parameters = [
        upload(torch.from_numpy(np.stack(layer, dtype=np.float32)), device)
        for layer in zip(*(job.weights for job in ordered), strict=True)
    ]
    optimiser, masks = first.optimiser(parameters), _masks(ordered, parameters)
    for step, active in enumerate((rows[:, :, 0, 0] >= 0).sum(axis=1).tolist()):
        for tensors in (optimiser.parameters, optimiser.velocity, masks):
            tensors[:] = [tensor[:active] for tensor in tensors]
        chosen = index[step, :active]
        targets = first.one_hot(labels[chosen[:, :size]])
        gradients = first.gradients(
            optimiser.parameters, inputs[chosen], targets, real[step, :active]
        )
        _clip_each(gradients, optimiser.max_norm)
        optimiser.descend(gradients, first.settings.learning_rate, masks)
    layers = [parameter.cpu().numpy() for parameter in parameters]
    return [[layer[ordered.index(job)] for layer in layers] for job in jobs]


def _masks(jobs: Sequence[HeadJob], parameters: Sequence[Tensor]) -> list[Tensor]:
    if not any(job.masks for job in jobs):
        return []
    free = [torch.ones_like(parameter[0]) for parameter in parameters]
    return [torch.stack(layer) for layer in zip(*(job.masks or free for job in jobs), strict=True)]


def _clip_each(gradients: Sequence[Tensor], max_norm: float) -> None:
    norms = torch.stack([own.flatten(1).norm(dim=1) for own in gradients]).norm(dim=0)
    factors = (max_norm / norms).clamp(max=1)
    for own in gradients:
        own.mul_(factors.view(-1, *[1] * (own.ndim - 1)))
