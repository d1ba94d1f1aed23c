"""Following the clients where most of their replies differ in form from the global model.

Flower's `FedAvg` never compares the two, so working apps differ in types, names and shapes.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.wire.records import view_npy


def agreed_shapes(
    replies: Sequence[Mapping[str, bytes] | None], clients: int
) -> dict[str, tuple[int, ...]]:
    """The names and shapes, in order, that most of the clients sent; otherwise nothing."""
    forms: Counter[tuple[tuple[str, tuple[int, ...]], ...]] = Counter()
    for encoded in filter(None, replies):
        with suppress(ValueError):
            forms[tuple((name, view_npy(data).shape) for name, data in encoded.items())] += 1
    return next((dict(form) for form, votes in forms.items() if 2 * votes > clients), {})


def agreed_type(name: str, model: Arrays, replies: Sequence[Arrays]) -> np.dtype[Any]:
    """The type that most replies give this array; otherwise the model's."""
    dtype, votes = Counter(arrays[name].dtype for arrays in replies).most_common(1)[0]
    return dtype if 2 * votes > len(replies) else model[name].dtype


def follow_types(model: Arrays, replies: Sequence[Arrays]) -> tuple[Arrays, set[str]]:
    """The model in types that can hold most replies' values, and the names of integer arrays.

    Flower's averaging returns counters as floats, so the replies decide what is an integer.
    """
    widened, integers = dict(model), set()
    for name, array in model.items():
        dtype = agreed_type(name, model, replies)
        if dtype.kind != "f":
            integers.add(name)
        elif dtype != array.dtype:
            wide = np.promote_types(dtype, array.dtype) if array.dtype.kind == "f" else dtype
            widened[name] = array.astype(wide, copy=False)
    return widened, integers
