"""For every class, the smallest trigger that sends most images to it.

As in Neural Cleanse (Wang et al. 2019), a trigger is a pattern seen through a mask. That paper
penalises the mask's area and searches for the penalty. Here the area is fixed at each step, and
shrinks or grows with the trigger's success, which settles in far fewer steps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.images.descent import Adam, Descent
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.compute import map_batches
from fbftl_flwr.runtime.progress import track
from fbftl_flwr.runtime.seeding import derive_rng

Classifier = Callable[[Tensor], Tensor]

WANTED_SUCCESS = 0.9
STEPS = 200
BATCH = 8  # Images for each class at each step.
FIRST_COVER, LARGEST_COVER = 0.25, 0.9  # Shares of the image.
SMALLEST_AREA = 0.25  # In pixels.
PATTERN_RATE, MASK_RATE, AREA_RATE = 0.25, 0.5, 0.07
MOMENTUM = 0.5
LOGIT_RANGE = (-9.0, 4.0)
BISECTIONS = 14


@dataclass(frozen=True, eq=False)
class Triggers:
    masks: Tensor  # (classes, 1, height, width), from 0 to 1.
    patterns: Tensor  # (classes, channels, height, width)

    @property
    def sizes(self) -> Tensor:
        return self.masks.sum(dim=(1, 2, 3))

    def apply(self, pixels: Tensor, target: int) -> Tensor:
        return torch.lerp(pixels, self.patterns[target], self.masks[target])


class Masks:
    """Masks of a chosen area. Steps in their logits gather that area on a few pixels."""

    def __init__(self, like: Tensor) -> None:
        self.values = torch.full_like(like[:, :1], FIRST_COVER)
        self.logits, self.velocity = self.values.logit(), torch.zeros_like(self.values)
        self.areas = _total(self.values)

    def step(self, gradient: Tensor, success: Tensor, rate: float) -> None:
        pixels = self.values[0].numel()
        surplus = ((success - WANTED_SUCCESS) / (1 - WANTED_SUCCESS)).clamp(min=-3)
        self.areas *= torch.exp(-AREA_RATE * rate * surplus).view_as(self.areas)
        self.areas.clamp_(SMALLEST_AREA, LARGEST_COVER * pixels)
        spread = (_total(gradient.square()) / pixels).sqrt() + 1e-20
        self.velocity.lerp_(gradient / spread, 1 - MOMENTUM)
        self.logits -= MASK_RATE * rate * self.velocity
        self._fit_areas()

    def _fit_areas(self) -> None:
        """Shift each mask's logits by bisection: Newton's method stalls on a saturated mask."""
        # The floor falls with the image's size, so that the background's area stays the same.
        floor, ceiling = LOGIT_RANGE[0] - math.log(self.values[0].numel() / 32**2), LOGIT_RANGE[1]
        low = floor - self.logits.amax(dim=(1, 2, 3), keepdim=True)
        high = ceiling - self.logits.amin(dim=(1, 2, 3), keepdim=True)
        for _ in range(BISECTIONS):
            logits = (self.logits + (middle := (low + high) / 2)).clamp_(floor, ceiling)
            too_large = _total(logits.sigmoid()) > self.areas
            low, high = torch.where(too_large, low, middle), torch.where(too_large, middle, high)
        self.logits, self.values = logits, logits.sigmoid()


def invert(
    model: Classifier,
    samples: Samples,
    victims: Sequence[Tensor],
    *,
    device: torch.device,
    chunk_size: int,
    seed: int,
) -> Triggers:
    """`victims` holds, for each class, the positions of the samples to send there."""
    classes, rng = len(victims), derive_rng(seed, "scan")
    grey = torch.full((classes, *samples.shape), 0.5, device=device)
    patterns, masks = Descent(grey, Adam(grey.new_ones(()), momentum=MOMENTUM)), Masks(grey)
    chunks = torch.arange(classes).split(max(1, chunk_size // BATCH))
    for step in track(range(STEPS), STEPS, "Searching for triggers"):
        drawn = torch.from_numpy(np.stack([rng.choice(own.numpy(), BATCH) for own in victims]))
        triggers = Triggers(masks.values, patterns.pixels)
        of_masks, of_patterns, success = _gradients(model, triggers, samples, drawn, chunks)
        rate = min(1.0, 2.1 - 2 * step / STEPS)
        patterns.step(of_patterns, PATTERN_RATE * rate)
        masks.step(of_masks, success, rate)
    return Triggers(masks.values, patterns.pixels)


def _gradients(
    model: Classifier, triggers: Triggers, samples: Samples, drawn: Tensor, chunks: Sequence[Tensor]
) -> list[Tensor]:
    """Those of the masks and of the patterns, and each trigger's success on its drawn samples."""
    device = triggers.masks.device

    @torch.enable_grad()
    def of_classes(targets: Tensor) -> tuple[Tensor, ...]:
        masks = triggers.masks[targets].requires_grad_()
        patterns = triggers.patterns[targets].requires_grad_()
        pixels = samples[drawn[targets].flatten()].pixels(device).unflatten(0, (-1, BATCH))
        logits = model(torch.lerp(pixels, patterns[:, None], masks[:, None]).flatten(0, 1))
        labels = targets.repeat_interleave(BATCH).to(device)
        loss = F.cross_entropy(logits, labels, reduction="sum")
        success = (logits.argmax(dim=1) == labels).view(-1, BATCH).float().mean(dim=1)
        return *torch.autograd.grad(loss, (masks, patterns)), success

    found = map_batches(of_classes, chunks, device, "Trying triggers")
    return [torch.cat(parts) for parts in zip(*found, strict=True)]


def _total(maps: Tensor) -> Tensor:
    return maps.sum(dim=(1, 2, 3), keepdim=True)
