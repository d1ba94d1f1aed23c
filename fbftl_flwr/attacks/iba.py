"""IBA (Nguyen et al. 2023): a network that learns a bounded change to the whole of each image."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.descent import Adam, Descent
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.training.learner import Learner

WIDTH, BATCH = 16, 16


@dataclass(frozen=True)
class Iba(Method):
    """The attackers' shared `patch` is the generator's weights, as one vector.

    The authors shrink the bound from 0.3 to 0.05 over 1,791 rounds; here it is fixed. Their
    confining of the update to rarely moved coordinates is `attack.neurotoxin`.
    """

    about = About(
        "iba",
        "A small U-Net, trained each round, changes every pixel a little.",
        source="Nguyen et al. 2023; generator ours",
        assumes="Attackers see each global model and share one generator.",
    )

    bound: float = setting(0.1, "The most that IBA changes a pixel, of 0 to 1.", gt=0, le=1)
    steps: int = setting(
        40, "IBA's training steps in a round.", key="generator_steps", ge=1, le=100_000
    )
    step_size: float = 0.01

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        return self._perturbed(pixels, _current_weights(pixels.shape[1], context).to(pixels))

    def adapt(
        self, learner: Learner, arrays: Arrays, samples: Samples, context: AttackContext
    ) -> Tensor:
        device, model = learner.reference.device, learner.model(arrays)
        weights = _current_weights(samples.shape[0], context).to(device)
        descent = Descent(weights, Adam(torch.ones_like(weights)), (-math.inf, math.inf))
        with threads(1):
            for step in range(self.steps if len(samples) else 0):
                drawn = torch.from_numpy(context.rng.integers(len(samples), size=BATCH))
                loss = partial(self._loss, model, samples[drawn].pixels(device), context.target)
                descent.descend(loss, self.step_size * (1 - step / self.steps))
        return descent.pixels

    def _perturbed(self, pixels: Tensor, weights: Tensor) -> Tensor:
        return (pixels + self.bound * generate(pixels, weights)).clamp(0, 1)

    def _loss(self, model: TransferModel, pixels: Tensor, target: int, weights: Tensor) -> Tensor:
        targets = torch.full((len(pixels),), target, device=pixels.device)
        return F.cross_entropy(model(self._perturbed(pixels, weights)), targets)


def generate(pixels: Tensor, weights: Tensor) -> Tensor:
    """A change in (-1, 1) for each pixel, from a U-Net that halves the image twice."""
    shapes = _kernel_shapes(pixels.shape[1])
    parts = weights.split([math.prod(shape) for shape in shapes])
    down, lower, up, last = (part.view(shape) for part, shape in zip(parts, shapes, strict=True))
    half = _activated(F.conv2d(2 * pixels - 1, down, stride=2, padding=1))
    quarter = _activated(F.conv2d(half, lower, stride=2, padding=1))
    raised = _activated(_doubled(quarter, up, half))
    return _doubled(torch.cat([half, raised], dim=1), last, pixels).tanh()


def _kernel_shapes(channels: int) -> list[tuple[int, ...]]:
    return [
        *((WIDTH, channels, 3, 3), (2 * WIDTH, WIDTH, 3, 3)),
        *((2 * WIDTH, WIDTH, 4, 4), (2 * WIDTH, channels, 4, 4)),
    ]


def _activated(maps: Tensor) -> Tensor:
    return F.group_norm(maps, 1).relu()


def _doubled(maps: Tensor, kernel: Tensor, like: Tensor) -> Tensor:
    doubled = F.conv_transpose2d(maps, kernel, stride=2, padding=1)
    return doubled[..., : like.shape[-2], : like.shape[-1]]


def _current_weights(channels: int, context: AttackContext) -> Tensor:
    if context.patch is not None:
        return context.patch
    count = sum(map(math.prod, _kernel_shapes(channels)))
    return torch.from_numpy(derive_rng(0, "generator").normal(0, 0.05, count).astype(np.float32))
