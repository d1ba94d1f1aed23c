"""Labelled samples as bytes: 8-bit images, or rows of UTF-8 text."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from fbftl_flwr.disk.hashing import digest_arrays, digest_of
from fbftl_flwr.images.modality import IMAGES, Modality, modality_of
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.runtime.gpu import upload
from fbftl_flwr.texts.packing import TEXT_BYTES, unpack

Index = Tensor | slice

RESIDENT_BYTES = 2**30


class ImageStore(Protocol):
    """Where pixels live: in a tensor, or in a file larger than memory."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Channels, height and width of one image; or the bytes in a text's row."""

    @property
    def digest(self) -> str: ...

    @property
    def nbytes(self) -> int: ...

    def read(self, ids: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class TensorImages:
    pixels: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.pixels.numel()

    @cached_property
    def digest(self) -> str:
        return digest_arrays({"pixels": self.pixels.cpu().numpy()})

    def read(self, ids: Tensor) -> Tensor:
        return self.pixels.index_select(0, upload(ids, self.pixels.device))


@dataclass(frozen=True, eq=False)
class Edits:
    """Images that stand in for stored ones: sample i shows `images[slots[i]]` unless that is -1."""

    slots: Tensor
    images: Tensor


@dataclass(frozen=True, eq=False)
class Samples:
    """A view of some images of a store. Indexing makes a smaller view and copies no pixels."""

    store: ImageStore
    ids: Tensor
    labels: Tensor
    edits: Edits | None = None

    @classmethod
    def of(cls, images: Tensor, labels: Tensor) -> "Samples":
        """Wrap uint8 images of shape (count, channels, height, width), or packed texts."""
        has_shape = images.ndim == 4 or images.shape[1:] == (TEXT_BYTES,)
        if images.dtype != torch.uint8 or not has_shape or len(images) != len(labels):
            raise ValueError("expected uint8 images of shape (N, C, H, W) and N labels")
        return cls(TensorImages(images), torch.arange(len(images)), labels.long().cpu())

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Index) -> "Samples":
        edits = self.edits and Edits(self.edits.slots[index], self.edits.images)
        return Samples(self.store, self.ids[index], self.labels[index], edits)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.store.shape

    @property
    def modality(self) -> Modality:
        return modality_of(self.shape)

    @property
    def texts(self) -> list[str]:
        return unpack(self.images)

    @property
    def images(self) -> Tensor:
        """A uint8 copy of the pixels, or of the packed texts."""
        images = self.store.read(self.ids)
        if self.edits is not None:
            stand_ins = self.edits.images[self.edits.slots[self.edited]]
            images[self.edited] = stand_ins.to(images.device)
        return images

    @property
    def edited(self) -> Tensor:
        if self.edits is None:
            return torch.zeros(len(self), dtype=torch.bool)
        return self.edits.slots >= 0

    @cached_property
    def digest(self) -> str:
        arrays = {"ids": self.ids.numpy(), "labels": self.labels.numpy()}
        if self.edits is not None:
            arrays |= {"slots": self.edits.slots.numpy(), "images": self.edits.images.numpy()}
        return digest_of(self.store.digest, digest_arrays(arrays))

    def inputs(self, device: torch.device) -> Tensor:
        """What a model takes: images as float32 in [0, 1], and texts as they are packed."""
        return self.modality.inputs(self.images.to(device))

    def pixels(self, device: torch.device) -> Tensor:
        if self.modality is not IMAGES:
            raise InputError("a method reads pixels, but these samples are texts")
        return self.inputs(device)

    def with_edits(self, positions: Tensor, images: Tensor, label: int | Tensor) -> "Samples":
        """These samples, with the ones at `positions` replaced and relabelled."""
        slots = torch.full((len(self),), -1)
        slots[positions] = torch.arange(len(positions))
        labels = self.labels.clone()
        labels[positions] = label
        return replace(self, labels=labels, edits=Edits(slots, images))

    def resident(self, device: torch.device) -> "Samples":
        """A copy on the device for repeated passes, unless the data set is too large to hold."""
        if self.store.nbytes > RESIDENT_BYTES:
            return self
        return Samples.of(self.images.to(device), self.labels)


def to_uint8(pixels: Tensor) -> Tensor:
    return pixels.detach().clamp(0, 1).mul(255).round().to(torch.uint8)


def as_8_bits(pixels: Tensor) -> Tensor:
    """Float pixels as they would be after saving."""
    return to_uint8(pixels) / 255
