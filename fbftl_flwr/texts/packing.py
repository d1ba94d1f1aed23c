"""Texts as rows of UTF-8 bytes, so that they are stored, edited and sent as images are."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# Room for the 512 tokens that a model reads at most, in all but a few scripts.
TEXT_BYTES = 4096


def encoded(text: str) -> bytes:
    """Cut between two characters, and without the zero byte that ends a row."""
    start = text[:TEXT_BYTES].replace("\0", " ").encode(errors="replace")[:TEXT_BYTES]
    return start.decode(errors="ignore").encode()


def pack(texts: Sequence[str]) -> Tensor:
    return pack_encoded([encoded(text) for text in texts])


def pack_encoded(texts: Sequence[bytes]) -> Tensor:
    rows = np.array(texts, f"S{TEXT_BYTES}").view(np.uint8)
    return torch.from_numpy(rows.reshape(len(texts), TEXT_BYTES))


def unpack(rows: Tensor) -> list[str]:
    strings = rows.cpu().contiguous().numpy().view(f"S{rows.shape[1]}")[:, 0]
    return [string.decode(errors="ignore") for string in strings.tolist()]
