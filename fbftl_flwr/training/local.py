"""What a client's training is given: its settings, its examples and their order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fbftl_flwr.methods import defaults
from fbftl_flwr.runtime.gpu import upload

# Only a guard against divergence: ordinary gradients are shorter.
MAX_GRADIENT_NORM = 5.0


@dataclass(frozen=True)
class LocalSettings:
    epochs: int = defaults.LOCAL_EPOCHS
    batch_size: int = defaults.LOCAL_BATCH
    learning_rate: float = defaults.LOCAL_RATE
    momentum: float = 0.0
    decay: float = 0.0
    coral: float = 0.0


@dataclass(frozen=True, eq=False)
class Examples:
    """Inputs for the trainable part of a model, by position."""

    inputs: Callable[[Tensor], Tensor]
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def labels_at(self, index: Tensor) -> Tensor:
        return self.labels.index_select(0, upload(index, self.labels.device))

    def select(self, positions: Tensor) -> "Examples":
        return Examples(lambda index: self.inputs(positions[index]), self.labels_at(positions))


def shuffled_batches(count: int, size: int, rng: np.random.Generator) -> Sequence[Tensor]:
    """Shuffled and near-equal: a last batch of a few images would make a full-size, noisy step."""
    return torch.from_numpy(rng.permutation(count)).tensor_split(-(-count // size))
