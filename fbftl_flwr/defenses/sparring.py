"""The detector's opponent in training."""

from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.compute import mixed_precision
from fbftl_flwr.defenses import patches
from fbftl_flwr.models.eraser import Detector
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.samples import Samples

# A batch of patches is tuned for this many of the detector's steps, then replaced.
BOUT = 10
# The model's gradient is nearly all of the cost, so each one serves this many moves.
MOVES = 3
# How much a patch minds being seen. Bold patches that barely hide are the ones that get through.
SHYNESS = (0.02, 0.4)
STEP_SIZES, MOMENTUM = (0.04, 0.15), 0.8
REMEMBERED_BATCHES = 80


class Opponent:
    """Tunes patches that fool `model` and slip past the detector, while the detector learns."""

    def __init__(self, model: TransferModel, public: Samples, rng: np.random.Generator) -> None:
        self.model, self.public, self.rng = model, public, rng
        self.size = min(32, model.backbone.chunk_size(public.shape, at_32_pixels=32))
        self.memory: deque[tuple[Tensor, Tensor]] = deque(maxlen=REMEMBERED_BATCHES * self.size)
        self.turn = 0

    def advance(self, detector: Detector) -> tuple[Tensor, Tensor]:
        """The patched images as they now are, and their masks."""
        age = self.turn % BOUT
        if not age:
            self._begin()
        loss = F.cross_entropy(
            self.model(self.pixels.requires_grad_()), self.targets, reduction="sum"
        )
        (towards_target,) = torch.autograd.grad(loss, self.pixels)
        for _ in range(MOVES):
            with mixed_precision(self.model.device):
                seen = detector(self.pixels.requires_grad_()).logsumexp((1, 2, 3), keepdim=True)
            (towards_hiding,) = torch.autograd.grad((self.shyness * seen).sum(), self.pixels)
            gradient = (towards_target + towards_hiding) * self.masks
            self.velocity = MOMENTUM * self.velocity + F.normalize(
                gradient, dim=(1, 2, 3), eps=1e-20
            )  # type: ignore[arg-type]
            move = patches.sharp_or_smooth(self.velocity, self.kinds) * self.masks
            self.pixels = (self.pixels.detach() - self.rates * (1.2 - age / BOUT) * move).clamp(
                0, 1
            )
        if age in (BOUT // 2, BOUT - 1) or not self.memory:
            self.memory.extend(zip(self.pixels - self.originals, self.masks, strict=True))
        self.turn += 1
        return self.pixels.detach(), self.masks

    def recall(self, count: int) -> tuple[Tensor, Tensor]:
        """What some earlier patches added to their images, and where."""
        drawn = [self.memory[index] for index in self.rng.integers(len(self.memory), size=count)]
        changes, masks = zip(*drawn, strict=True)
        return torch.stack(changes), torch.stack(masks)

    def _begin(self) -> None:
        rng, device = self.rng, self.model.device
        samples = self.public[torch.from_numpy(rng.integers(len(self.public), size=self.size))]
        self.originals = samples.pixels(device)
        self.pixels: Tensor = self.originals.clone()
        self.velocity: Tensor = torch.zeros_like(self.pixels)
        self.masks = patches.blobs(self.pixels, rng)
        self.targets = patches.wrong_labels(samples.labels, self.model.classes, rng).to(device)
        self.shyness = patches.log_uniform(*SHYNESS, self.pixels, rng)
        self.rates = patches.log_uniform(*STEP_SIZES, self.pixels, rng)
        self.kinds = patches.draw(rng.integers(4, size=self.size), self.pixels)
