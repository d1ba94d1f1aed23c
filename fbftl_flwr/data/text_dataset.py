"""Data sets of texts, which are small enough to be held in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fbftl_flwr.data.dataset import Dataset, Entry, index_of, indexed_dataset
from fbftl_flwr.data.records import Listing
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.texts.packing import TEXT_BYTES, encoded, pack_encoded


@dataclass(frozen=True, eq=False)
class StoredTexts:
    texts: list[bytes]
    rows: NDArray[np.int64]
    shape: tuple[int, ...]
    digest: str

    @property
    def nbytes(self) -> int:
        """Once they are packed."""
        return len(self.rows) * TEXT_BYTES

    def read(self, ids: Tensor) -> Tensor:
        return pack_encoded([self.texts[row] for row in self.rows[ids.numpy()]])


def open_texts(fingerprint: str, read: Callable[[], Listing]) -> Dataset:
    key = cache.key_of(code_digest(f"{__package__}.sources"), fingerprint, "texts")
    index = cache.fetch("data", key, lambda: _index(read()))
    return indexed_dataset(index, partial(StoredTexts, index["texts"].tobytes().split(b"\0")))


def _index(listing: Listing) -> Arrays:
    entries, texts, cut = [], [], 0
    for record in listing.records:
        assert isinstance(record.image, bytes)
        texts.append(encoded(record.image.decode()))
        entries.append(Entry.of(record, texts[-1]))
        cut += len(record.image) > TEXT_BYTES
    if not entries:
        raise InputError("it holds no texts")
    warnings = [f"Long texts were cut to their first {TEXT_BYTES:,} bytes: {cut:,}."] * bool(cut)
    about: dict[str, object] = {"shape": [TEXT_BYTES], "warnings": [*listing.warnings, *warnings]}
    joined = np.frombuffer(b"\0".join(texts), np.uint8)
    return index_of(entries, listing, about) | {"texts": joined}
