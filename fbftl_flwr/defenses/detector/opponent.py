"""The detector's opponent in training."""

from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.defenses import patches
from fbftl_flwr.defenses.detector.network import Detector
from fbftl_flwr.images.descent import Descent, Signed, loss_and_gradient
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.compute import mixed_precision

# A batch of patches is tuned for this many of the detector's steps, then replaced.
BATCH_STEPS = 10
# The model's gradient is nearly all of the cost, so each one serves this many moves.
MOVES = 3
# How much a patch minds being seen. Bold patches that barely hide are the ones that get through.
DETECTION_PENALTIES = (0.02, 0.4)
STEP_SIZES, MOMENTUM = (0.04, 0.15), 0.8
REMEMBERED_BATCHES = 80


class PatchBatch:
    """One batch of patches, tuned to fool `model` and to slip past a detector."""

    def __init__(self, model: TransferModel, samples: Samples, rng: np.random.Generator) -> None:
        self.model, self.age = model, 0
        self.originals = pixels = samples.pixels(model.device)
        self.masks = patches.blobs(pixels, rng)
        self.targets = patches.wrong_labels(samples.labels, model.classes, rng).to(model.device)
        self.penalties = patches.log_uniform(*DETECTION_PENALTIES, pixels, rng)
        self.rates = patches.log_uniform(*STEP_SIZES, pixels, rng)
        kinds = patches.random_kinds(pixels, rng)
        rule = Signed(lambda values: patches.sharp_or_smooth(values, kinds) * self.masks, MOMENTUM)
        self._descent = Descent(pixels, rule)

    @property
    def pixels(self) -> Tensor:
        return self._descent.pixels

    def advance(self, detector: Detector) -> None:
        def target_loss(pixels: Tensor) -> Tensor:
            return F.cross_entropy(self.model(pixels), self.targets, reduction="sum")

        def detection_loss(pixels: Tensor) -> Tensor:
            with mixed_precision(self.model.device):
                seen: Tensor = detector(pixels).logsumexp((1, 2, 3), keepdim=True)
            return self.penalties * seen

        missing = loss_and_gradient(target_loss, self.pixels)[1]
        for _ in range(MOVES):
            showing = loss_and_gradient(detection_loss, self.pixels)[1]
            direction = F.normalize(((missing + showing) * self.masks).flatten(1), eps=1e-20)
            rates = self.rates * (1.2 - self.age / BATCH_STEPS)
            self._descent.step(direction.view(self.pixels.shape), rates)
        self.age += 1


class Opponent:
    """Tunes one batch after another while the detector learns, and remembers its recent patches."""

    def __init__(
        self, model: TransferModel, public: Samples, most: int, rng: np.random.Generator
    ) -> None:
        """A batch has at most `most` images."""
        self.model, self.public, self.rng = model, public, rng
        self.size = min(32, most, model.backbone.chunk_size(public.shape, at_32_pixels=32))
        self.memory: deque[tuple[Tensor, Tensor]] = deque(maxlen=REMEMBERED_BATCHES * self.size)
        self.batch = self._new_batch()

    def advance(self, detector: Detector) -> tuple[Tensor, Tensor]:
        """The patched images as they now are, and their masks."""
        batch = self.batch = self._new_batch() if self.batch.age == BATCH_STEPS else self.batch
        batch.advance(detector)
        if batch.age in (BATCH_STEPS // 2 + 1, BATCH_STEPS) or not self.memory:
            self.memory.extend(zip(batch.pixels - batch.originals, batch.masks, strict=True))
        return batch.pixels, batch.masks

    def recall(self, count: int) -> tuple[Tensor, Tensor]:
        """What some earlier patches added to their images, and where."""
        drawn = [self.memory[index] for index in self.rng.integers(len(self.memory), size=count)]
        changes, masks = zip(*drawn, strict=True)
        return torch.stack(changes), torch.stack(masks)

    def _new_batch(self) -> PatchBatch:
        drawn = torch.from_numpy(self.rng.integers(len(self.public), size=self.size))
        return PatchBatch(self.model, self.public[drawn], self.rng)
