"""What differs between images and texts, once both are stored as bytes."""

from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from fbftl_flwr.texts.packing import pack, unpack

PROBE_WORDS = ["the", "a", "my", "is", "not", "why", "card", "good", "bad", "film", "time", "new"]
NOISE_WORDS = 12


class Modality(Protocol):
    name: Literal["images", "texts"]

    def inputs(self, stored: Tensor) -> Tensor:
        """What a model takes."""

    def probe(self, count: int, shape: Sequence[int]) -> Tensor:
        """Inputs that are always the same, to try a model on."""

    def noise(self, count: int, like: Tensor, rng: np.random.Generator) -> Tensor:
        """Stored samples that mean nothing, of the same kind as the stored samples `like`."""

    def extremes(self, shape: Sequence[int]) -> Tensor:
        """Two stored samples that span the usual values."""

    def quoted(self, stored: Tensor) -> list[str]:
        """The samples as a result quotes them; none if it cannot."""


class _Images:
    name: Literal["images", "texts"] = "images"

    def inputs(self, stored: Tensor) -> Tensor:
        return stored.float().div_(255)

    def probe(self, count: int, shape: Sequence[int]) -> Tensor:
        return torch.rand(count, *shape, generator=torch.Generator().manual_seed(0))

    def noise(self, count: int, like: Tensor, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(rng.integers(256, size=(count, *like.shape[1:]), dtype=np.uint8))

    def extremes(self, shape: Sequence[int]) -> Tensor:
        return torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, *shape)

    def quoted(self, stored: Tensor) -> list[str]:
        return []


class _Texts:
    name: Literal["images", "texts"] = "texts"

    def inputs(self, stored: Tensor) -> Tensor:
        return stored

    def probe(self, count: int, shape: Sequence[int]) -> Tensor:
        return self.noise(count, pack([]), np.random.default_rng(0))

    def noise(self, count: int, like: Tensor, rng: np.random.Generator) -> Tensor:
        words = sorted({word for text in unpack(like) for word in text.split()}) or PROBE_WORDS
        drawn = rng.integers(len(words), size=(count, NOISE_WORDS))
        return pack([" ".join(words[index] for index in row) for row in drawn])

    def extremes(self, shape: Sequence[int]) -> Tensor:
        return pack(["", " ".join(PROBE_WORDS)])

    def quoted(self, stored: Tensor) -> list[str]:
        return unpack(stored)


IMAGES: Modality = _Images()
TEXTS: Modality = _Texts()


def modality_of(shape: Sequence[int]) -> Modality:
    """From the shape of one stored sample."""
    return TEXTS if len(shape) == 1 else IMAGES
