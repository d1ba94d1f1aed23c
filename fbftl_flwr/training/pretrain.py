"""The server's training on public data."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods import defaults
from fbftl_flwr.models.transfer import TransferModel, keep_frozen_statistics
from fbftl_flwr.runtime.compute import mixed_precision, seeded_torch, threads
from fbftl_flwr.runtime.cores import core_count
from fbftl_flwr.runtime.errors import RunError
from fbftl_flwr.runtime.gpu import upload
from fbftl_flwr.runtime.progress import track
from fbftl_flwr.runtime.seeding import derive_rng, derive_seed
from fbftl_flwr.training.checkpoints import Checkpoint
from fbftl_flwr.training.sgd import Sgd

log = logging.getLogger(__name__)

# Positions and a generator in; the inputs for those positions out.
Batcher = Callable[[Tensor, np.random.Generator], Tensor]

WARM_UP_SHARE = 0.03


@dataclass(frozen=True)
class Schedule:
    """FB-FTL's schedule: half of the epochs at the learning rate, half at a tenth of it."""

    epochs: int = defaults.PRETRAIN_EPOCHS
    learning_rate: float = defaults.PRETRAIN_RATE
    batch_size: int = defaults.PRETRAIN_BATCH
    shift: float = defaults.PRETRAIN_SHIFT
    flip: bool = False

    def steps_per_epoch(self, images: int) -> int:
        """Near-equal batches: a last batch of one image would upset BatchNorm."""
        return max(1, round(images / self.batch_size))

    def rate(self, step: int, steps_per_epoch: int) -> float:
        late = step // steps_per_epoch >= math.ceil(self.epochs / 2)
        warm_up = min(1.0, (step + 1) / (WARM_UP_SHARE * self.epochs * steps_per_epoch))
        return self.learning_rate * warm_up * (0.1 if late else 1.0)


def augment(pixels: Tensor, schedule: Schedule, rng: np.random.Generator) -> Tensor:
    """Shift and flip each image, as one gather whose edges repeat."""
    count, _, height, width = pixels.shape
    reach = round(schedule.shift * height)
    if not reach and not schedule.flip:
        return pixels
    rows = np.arange(height) + rng.integers(-reach, reach + 1, (count, 1))
    columns = np.arange(width) + rng.integers(-reach, reach + 1, (count, 1))
    if schedule.flip:
        columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    down, across = (
        upload(torch.from_numpy(own.clip(0, side - 1)), pixels.device)
        for own, side in ((rows, height), (columns, width))
    )
    index = (down[:, :, None] * width + across[:, None, :]).flatten(1)[:, None]
    return pixels.flatten(2).gather(2, index.expand(-1, pixels.shape[1], -1)).view_as(pixels)


def pretrain(
    model: TransferModel,
    public: Samples,
    schedule: Schedule,
    seed: int = 0,
    targets: Tensor | None = None,
) -> None:
    """Train the whole model in place, on the samples' labels or on soft `targets`."""
    public = public.resident(model.device)

    def batch(positions: Tensor, rng: np.random.Generator) -> Tensor:
        return augment(public[positions].pixels(model.device), schedule, rng)

    fit(model, batch, public.labels if targets is None else targets, schedule, seed)


def fit(module: nn.Module, batch: Batcher, targets: Tensor, schedule: Schedule, seed: int) -> None:
    device = next(module.parameters()).device
    targets = targets.to(device)
    rng = derive_rng(seed, "pre-training")
    steps = schedule.steps_per_epoch(len(targets))
    optimiser = Sgd(module, max_norm=1.0, momentum=0.9, decay=5e-4)
    keep_frozen_statistics(module.train())
    order, total = torch.arange(len(targets)), torch.zeros((), device=device)
    batches, last = order.tensor_split(steps), schedule.epochs * steps
    checkpoint = Checkpoint(module, [order, total, *optimiser.velocity], rng, device)
    with threads(core_count()), seeded_torch(derive_seed(seed, "dropout"), device):
        if first := checkpoint.restore():
            log.info("Pre-training goes on from its checkpoint at %d%%", 100 * first // last)
        for step in track(range(first, last), last - first, "Pre-training"):
            if step % steps == 0:
                order.copy_(torch.from_numpy(rng.permutation(len(targets))))
                total.zero_()
            positions = batches[step % steps]
            inputs = batch(positions, rng)
            with mixed_precision(device):
                loss = F.cross_entropy(module(inputs), targets[upload(positions, device)])
            optimiser.step(loss, schedule.rate(step, steps))
            total += loss.detach()
            if step % steps == steps - 1:
                mean = float(total) / steps
                log.debug("Pre-training epoch %d: loss %.3f", step // steps + 1, mean)
                if not math.isfinite(mean):
                    raise RunError("Pre-training diverged; lower pretrain.learning_rate")
            checkpoint.save_if_due(step + 1)
    module.eval()
