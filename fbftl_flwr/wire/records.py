"""Flower's array records as NumPy arrays, without copies and without trusting the sender."""

import io
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.lib import format as npy
from numpy.typing import NDArray

from fbftl_flwr.disk.hashing import Arrays

MAX_HEADER_BYTES = 1024


def view_npy(content: bytes) -> NDArray[Any]:
    """A read-only view. `np.load` would first allocate whatever size the header claims."""
    start = 10 + int.from_bytes(content[8:10], "little")
    shape, fortran_order, dtype = _parse_header(content[: min(start, MAX_HEADER_BYTES)])
    if dtype.kind not in "biuf" or len(content) - start != math.prod(shape) * dtype.itemsize:
        raise ValueError("not a numeric array of the size that its header gives")
    values = np.frombuffer(content, dtype, offset=start)
    return values.reshape(shape, order="F" if fortran_order else "C")


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = io.BytesIO(header)
    try:
        npy.read_magic(stream)
        return npy.read_array_header_1_0(stream)
    except Exception as error:  # NumPy lets its tokenizer's and parser's errors through.
        raise ValueError("not a NumPy array") from error


def from_record(record: ArrayRecord) -> Arrays:
    return {name: view_npy(array.data) for name, array in record.items()}


def to_record(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    return ArrayRecord(
        {name: _encode(np.asarray(array, order="C")) for name, array in arrays.items()}
    )


def _encode(array: NDArray[Any]) -> Array:
    """What `Array(array)` gives, with one copy instead of two."""
    header = io.BytesIO()
    npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
    content = b"".join([header.getvalue(), array.reshape(-1).view(np.uint8).data])
    return Array(str(array.dtype), array.shape, "numpy.ndarray", content)
