"""FB-FTL (Arazzi et al. 2024): distil the target class into the region that Grad-CAM marks."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.attacks.drawing import gaussian_noise
from fbftl_flwr.attacks.gradcam import grad_cam, threshold
from fbftl_flwr.attacks.matching import (
    Distance,
    head_matching,
    log_odds,
    require_derivatives,
    require_linear_head,
    whole_matching,
)
from fbftl_flwr.attacks.placement import Placement, placed, placement_setting, size_setting
from fbftl_flwr.images.descent import Adam, Descent
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.models.perceptual import pretrained_lpips
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.training.reference import Reference

Matching = Literal["head", "all-image", "all-batch", "cross-entropy"]
Variant = Literal["plain-noise", "lpips-noise", "lpips-original"]


@dataclass(frozen=True)
class FbFtl(Method):
    about = About(
        "fb-ftl",
        "Distils the target class into each image's Grad-CAM region.",
        source="Arazzi et al. 2024 (FB-FTL)",
        assumes="Attacker has the pre-trained model and public images.",
        needs=("pretrained",),
    )

    tau: float = threshold()
    steps: int = setting(40, "Distillation steps.", ge=1, le=100_000)
    step_size: float = setting(0.2, "Adam's first step, in pixels of range 1.", gt=0, le=1)
    matching: Matching = setting(
        "head",
        "`head` by image (ours); all parameters: `all-image`, `all-batch` (the paper's); or "
        "`cross-entropy`, a plain adversarial patch.",
    )
    variant: Variant = setting(
        "plain-noise", "Loss and start: `plain-noise`, `lpips-noise` or `lpips-original`."
    )
    lpips_weight: float = setting(
        5.0,
        "The weight of LPIPS in the loss.",
        only_with={"attack.variant": ["lpips-noise", "lpips-original"]},
        ge=0,
    )
    placement: Placement = placement_setting()
    corner_size: int = size_setting()

    cached: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.placement == "best":
            raise InputError("attack.placement=best needs attack.adaptive=true")

    @property
    def needs_target_images(self) -> bool:
        return self.matching != "cross-entropy"

    @property
    def uses_lpips(self) -> bool:
        return self.variant != "plain-noise"

    @property
    def by_image(self) -> bool:
        """The other two gain nothing from a larger batch, or would be changed by one."""
        return self.matching in ("head", "cross-entropy")

    def check_model(self, model: TransferModel, pixels: Tensor) -> None:
        if self.matching == "head":
            require_linear_head(model)
        require_derivatives(model, pixels, second=self.matching in ("all-image", "all-batch"))

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        heat, flat = grad_cam(context.reference.fast, pixels, labels)
        trainable, changed = placed(self.placement, self.corner_size, heat > self.tau)
        noisy = changed & ~trainable if self.variant == "lpips-original" else changed
        chunks = context.chunk_rngs or [(slice(None), context.rng)]
        noise = torch.cat([gaussian_noise(pixels[span], rng) for span, rng in chunks])
        start = torch.where(noisy, noise, pixels)
        descent, loss = Descent(start, Adam(trainable)), self._loss(pixels, context)
        rates = (self.step_size * (1 - done / self.steps) for done in range(self.steps))
        losses = [descent.descend(loss, rate) for rate in rates]
        context.notes.update(
            mask=changed, heat=heat, flat=flat, first_loss=losses[0], last_loss=losses[-1]
        )
        return descent.pixels

    def _loss(self, originals: Tensor, context: AttackContext) -> Distance:
        distance = _distance(context.reference, context.target, self.matching)
        if not self.uses_lpips:
            return distance
        perceptual = pretrained_lpips(originals.device).distance_from(originals)
        return lambda pixels: distance(pixels) + self.lpips_weight * perceptual(pixels)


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
