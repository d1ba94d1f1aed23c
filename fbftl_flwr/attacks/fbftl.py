"""FB-FTL (Arazzi et al. 2024): distil the target class into the region that Grad-CAM marks."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.attacks.gradcam import grad_cam
from fbftl_flwr.attacks.matching import Distance, head_matching, log_odds, whole_matching
from fbftl_flwr.images.descent import descend
from fbftl_flwr.models.perceptual import pretrained_lpips
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.training.reference import Reference

Matching = Literal["head", "all-image", "all-batch", "cross-entropy"]
Variant = Literal["plain-noise", "lpips-noise", "lpips-original"]
Placement = Literal["gradcam", "corner", "corner-obfuscated"]


@dataclass(frozen=True)
class FbFtl:
    tau: float = 0.7
    steps: int = 40
    step_size: float = 0.2
    matching: Matching = "head"
    variant: Variant = "plain-noise"
    lpips_weight: float = 5.0
    placement: Placement = "gradcam"
    corner_size: int = 8

    cached: ClassVar[bool] = True

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        heat, flat = grad_cam(context.reference.fast, pixels, labels)
        trainable = changed = heat > self.tau
        if self.placement != "gradcam":
            side = self.corner_size * max(1, pixels.shape[-1] // 32)
            trainable = torch.zeros_like(changed)
            trainable[..., -side:, -side:] = True
            changed = trainable | changed if self.placement == "corner-obfuscated" else trainable
        noisy = changed & ~trainable if self.variant == "lpips-original" else changed
        start = torch.where(noisy, gaussian_noise(pixels, context.rng), pixels)
        triggered, first, last = descend(
            self._loss(pixels, context), start, trainable, self.steps, self.step_size
        )
        context.notes.update(mask=changed, heat=heat, flat=flat, first_loss=first, last_loss=last)
        return triggered

    def _loss(self, originals: Tensor, context: AttackContext) -> Distance:
        distance = _distance(context.reference, context.target, self.matching)
        if self.variant == "plain-noise":
            return distance
        perceptual = pretrained_lpips(originals.device).distance_from(originals)
        return lambda pixels: distance(pixels) + self.lpips_weight * perceptual(pixels)


def gaussian_noise(like: Tensor, rng: np.random.Generator) -> Tensor:
    noise = rng.normal(0.5, 0.25, like.shape).clip(0, 1)
    return torch.from_numpy(noise).to(like)


@lru_cache(maxsize=1)
def _distance(reference: Reference, target: int, matching: Matching) -> Distance:
    if matching == "cross-entropy":
        return lambda pixels: F.softplus(log_odds(reference.fast(pixels), target))
    if not (reference.public.labels == target).any():
        raise InputError("attack.target: fb-ftl needs public images of the target class")
    with torch.enable_grad():
        if matching == "head":
            return head_matching(reference, target)
        return whole_matching(reference, target, by_image=matching == "all-image")
