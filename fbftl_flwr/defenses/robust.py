"""Hardening a pre-trained model against adversarial patches."""

import copy
import logging
import math
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fbftl_flwr.defenses.base import PretrainingJob
from fbftl_flwr.defenses.patches import adversarial_patches, blobs, log_uniform, wrong_labels
from fbftl_flwr.defenses.plain import PIXELS, Images, Inputs
from fbftl_flwr.images.blanking import blank
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.models.classifier import own_state, whole_model
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.seeding import derive_seed
from fbftl_flwr.training.pretrain import WARM_UP_SHARE, Schedule, augment, fit

log = logging.getLogger(__name__)

# On a few hundred images, the plain epochs are too few steps to harden a model much.
LEAST_STEPS = 660
PATCH_STEPS = 3
REACH = (0.06, 0.6)
RATE_SHARE = 0.3  # Of the plain learning rate.


@dataclass(frozen=True)
class Hardening(Method):
    about = About(
        "robust",
        "Goes on to train against sharp and smooth adversarial patches.",
        source="Ours",
        assumes="The public data is clean.",
    )

    epochs: int | None = setting(
        None,
        f"Epochs against patches, after the plain ones. Default: as many, or {LEAST_STEPS} steps.",
        key="robust_epochs",
        ge=1,
        le=10_000,
    )

    def pretrain(self, job: PretrainingJob) -> TransferModel:
        enough = math.ceil(LEAST_STEPS / job.schedule.steps_per_epoch(len(job.public)))
        epochs = self.epochs or max(job.schedule.epochs, enough)
        model = job.plain().model.unfreeze()
        log.info("Hardening the model against patches")
        harden(model, job.public, replace(job.schedule, epochs=epochs), job.seed)
        return model


@dataclass(frozen=True)
class Fading(Schedule):
    """Falls steadily to zero, which suits a single epoch too."""

    def rate(self, step: int, steps_per_epoch: int) -> float:
        done = (step + 0.5) / (self.epochs * steps_per_epoch)
        return RATE_SHARE * self.learning_rate * min(done / WARM_UP_SHARE, 1 - done)


def harden(
    model: nn.Module, public: Images, schedule: Schedule, seed: int = 0, *, inputs: Inputs = PIXELS
) -> None:
    """Go on training in place, with half of each batch patched and an eighth blanked."""
    samples = inputs.samples(public)
    if isinstance(model, TransferModel):
        _harden(model, samples, schedule, seed)
        return
    own = whole_model(copy.deepcopy(model), samples.shape, mean=inputs.mean, std=inputs.std)
    _harden(own, samples, schedule, seed)
    model.load_state_dict(own_state(own))


def _harden(model: TransferModel, public: Samples, schedule: Schedule, seed: int) -> None:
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
