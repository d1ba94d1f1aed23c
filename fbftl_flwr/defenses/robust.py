"""Hardening a pre-trained model against adversarial patches."""

from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor

from fbftl_flwr.defenses.patches import adversarial_patches, blobs, log_uniform, wrong_labels
from fbftl_flwr.images.blanking import blank
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.seeding import derive_seed
from fbftl_flwr.training.pretrain import WARM_UP_SHARE, Schedule, augment, fit

PATCH_STEPS = 3
REACH = (0.06, 0.6)
RATE_SHARE = 0.3  # Of the plain learning rate.


@dataclass(frozen=True)
class Fading(Schedule):
    """Falls steadily to zero, which suits a single epoch too."""

    def rate(self, step: int, steps_per_epoch: int) -> float:
        done = (step + 0.5) / (self.epochs * steps_per_epoch)
        return RATE_SHARE * self.learning_rate * min(done / WARM_UP_SHARE, 1 - done)


def harden(model: TransferModel, public: Samples, schedule: Schedule, seed: int = 0) -> None:
    """Go on training in place, with half of each batch patched and an eighth blanked."""
    public, device = public.resident(model.device), model.device

    def batch(positions: Tensor, rng: np.random.Generator) -> Tensor:
        pixels = augment(public[positions].pixels(device), schedule, rng)
        masks, half, eighth = blobs(pixels, rng), len(pixels) // 2, len(pixels) // 8
        targets = wrong_labels(public.labels[positions[:half]], model.classes, rng).to(device)
        reach = log_uniform(*REACH, pixels[:half], rng)
        patched = adversarial_patches(
            model.eval(), pixels[:half], masks[:half], targets, reach, PATCH_STEPS, rng
        )
        model.train()
        blanked = blank(pixels[half : half + eighth], masks[half : half + eighth])
        return torch.cat([patched, blanked, pixels[half + eighth :]])

    fit(model, batch, public.labels, Fading(**asdict(schedule)), derive_seed(seed, "hardening"))
