"""Finding the inputs and labels in an app's batches, and seeing every batch that it loads."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

LABEL_NAMES = ("label", "labels", "target", "targets", "y", "class")
IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"


@dataclass(frozen=True)
class BatchLayout:
    """The keys of a dict batch, or the positions in a tuple."""

    images: Any
    labels: Any

    @classmethod
    def of(cls, batch: Any, images: Any = None, labels: Any = None) -> "BatchLayout | None":
        """None if it leaves doubt. `images` and `labels` are the keys to take if it has them."""
        parts = tensors_in(batch)
        pictures = [key for key, part in parts.items() if part.ndim in (3, 4)]
        has_tokens = not pictures and IDS in parts and MASK in parts
        images = IDS if has_tokens else images if images in pictures else _only(pictures)
        if images is None or (TYPES in parts and parts[TYPES].any()):  # Those are pairs of texts.
            return None
        parts.pop(MASK, None)
        classes = [key for key, part in parts.items() if _are_labels(part, len(parts[images]))]
        if labels not in classes:
            named = [key for key in classes if str(key).lower() in LABEL_NAMES or key == 1]
            labels = _only(named or classes)
        return None if labels is None else (TokenLayout if has_tokens else cls)(images, labels)

    def read(self, batch: Any) -> tuple[Tensor, Tensor]:
        return batch[self.images], batch[self.labels]

    def replaced(self, batch: Any, images: Tensor, labels: Tensor) -> Any:
        changed: Any = copy.copy(batch) if isinstance(batch, MutableMapping) else list(batch)
        changed[self.images], changed[self.labels] = images, labels
        if isinstance(batch, tuple):
            return getattr(type(batch), "_make", tuple)(changed)
        return changed


class TokenLayout(BatchLayout):
    """Its inputs are the token ids and the attention mask, of shape (texts, 2, tokens)."""

    def read(self, batch: Any) -> tuple[Tensor, Tensor]:
        return torch.stack([batch[IDS], batch[MASK].to(batch[IDS])], dim=1), batch[self.labels]

    def replaced(self, batch: Any, images: Tensor, labels: Tensor) -> Any:
        changed = super().replaced(batch, images[:, 0].contiguous(), labels)
        changed[MASK] = images[:, 1].to(batch[MASK]).contiguous()
        if TYPES in batch:
            changed[TYPES] = torch.zeros_like(changed[IDS])
        return changed


def tensors_in(batch: Any) -> dict[Any, Tensor]:
    if isinstance(batch, tuple | list):
        batch = dict(enumerate(batch))
    parts = batch.items() if isinstance(batch, Mapping) else ()
    return {key: part for key, part in parts if isinstance(part, Tensor)}


def class_indices(labels: Tensor) -> Tensor:
    """From indices in a vector or a column, or from one-hot rows."""
    labels = labels.reshape(len(labels), -1)
    return (labels[:, 0].long() if labels.shape[1] == 1 else labels.float().argmax(dim=1)).cpu()


def relabelled(labels: Tensor, rows: Tensor, classes: Tensor) -> Tensor:
    """A copy in the same form."""
    flat = labels.reshape(len(labels), -1).clone()
    one_hot = flat.shape[1] > 1
    flat[rows] = (torch.eye(flat.shape[1])[classes] if one_hot else classes[:, None]).to(flat)
    return flat.reshape(labels.shape)


@contextmanager
def intercepting_loaders(
    on_batch: Callable[[Any, Any], Any], on_end: Callable[[Any], None] = lambda dataset: None
) -> Iterator[None]:
    """`on_batch(dataset, batch)` returns the batch that the app gets. It is called in the app's own
    thread, after any workers, transforms and collation."""
    take_next = _BaseDataLoaderIter.__next__

    def intercepted(iterator: _BaseDataLoaderIter) -> Any:
        try:
            batch = take_next(iterator)
        except StopIteration:
            on_end(iterator._dataset)
            raise
        return on_batch(iterator._dataset, batch)

    with patch.object(_BaseDataLoaderIter, "__next__", intercepted):
        yield


def _are_labels(part: Tensor, count: int) -> bool:
    if part.ndim not in (1, 2) or len(part) != count:
        return False
    if part.ndim == 2 and part.shape[1] > 1:
        return bool((part.sum(dim=1) == 1).all())
    return not part.is_floating_point() or bool((part == part.round()).all())


def _only(keys: list[Any]) -> Any:
    return keys[0] if len(keys) == 1 else None
