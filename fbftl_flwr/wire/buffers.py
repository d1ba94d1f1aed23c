"""Arrays that are not trained, such as BatchNorm's statistics, and keeping variances valid."""

import re
import string
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.wire.checks import VARIANCE_ENDING

BUFFER_ENDINGS = ("running_mean", VARIANCE_ENDING, "num_batches_tracked")
VARIANCE_NAME = re.compile(r"(\b|_)var(iance)?(:\d+)?$")  # As PyTorch, Keras and Flax name it.
BATCH_NORM_EPSILON = 1e-5
# A buffer is implausible if it moved this many times as far as any other client's.
IMPLAUSIBLE = 3

Listed = Collection[str | int] | None


def find_buffers(names: Collection[str], listed: Listed) -> set[str]:
    if listed is None:
        return {name for name in names if name.endswith(BUFFER_ENDINGS)}
    known: dict[str | int, str] = dict(enumerate(names))
    known |= {name: name for name in names}
    if unknown := [key for key in listed if key not in known]:
        raise InputError(f"buffers: the model has no array {unknown[0]!r}")
    return {known[key] for key in listed}


def combine_buffer(
    name: str, old: NDArray[Any], replies: Sequence[NDArray[Any]], shares: Floats, *, robust: bool
) -> Any:
    """The admitted clients' weighted mean, or if `robust` a value that no one client can set."""
    admitted = shares > 0
    if not admitted.any():
        return old
    values = np.array(replies, dtype=float)
    if not robust:
        return np.average(values[admitted], axis=0, weights=shares[admitted])
    # Rules do not see buffers, and a median of one or two, as under Krum, is no protection.
    if admitted.sum() < 3 <= len(values):
        median = np.median(values, axis=0)
        # A variance divides, so one near zero does as much harm as a huge one.
        divides = VARIANCE_NAME.search(name) or (old.ndim and (np.minimum(old, median) > 0).all())
        if _stands_out(values - old, admitted) or (
            divides and _stands_out(_logarithm(values) - _logarithm(old), admitted)
        ):
            return median
    return np.median(values[admitted], axis=0)


def _stands_out(changes: Floats, admitted: NDArray[np.bool_]) -> bool:
    moved = np.array([np.sqrt(np.square(change).sum()) for change in changes])
    return bool(moved[admitted].max() > IMPLAUSIBLE * np.sort(moved)[-2])


def _logarithm(variances: NDArray[Any]) -> Floats:
    logarithm: Floats = np.log(np.maximum(variances, 0, dtype=float) + BATCH_NORM_EPSILON)
    return logarithm


def repair_variances(
    result: Arrays, model: Arrays, replies: Sequence[Arrays], listed: Listed
) -> list[str]:
    """Give the clients' median to each value of a likely variance that has turned negative.

    Without names, that is any vector with no negative value in the model and in half of the
    replies. Trained scales can look the same, so nothing else is touched and nobody is rejected.
    """
    if len({name.rstrip(string.digits) for name in model}) == 1 and min(model)[-1:].isdigit():
        candidates = set(model) if listed is None else find_buffers(model, listed)
    else:
        candidates = {name for name in model if "var" in name and VARIANCE_NAME.search(name)}
    repaired = []
    for name in sorted(candidates):
        old, new = model[name], result[name]
        is_vector = old.size in old.shape
        if not is_vector or not old.any() or old.min() < 0 or new.min() >= 0:
            continue
        valid = [arrays[name] for arrays in replies if arrays[name].min() >= 0]
        if 2 * len(valid) >= len(replies):
            median = np.median(np.array(valid, dtype=float), axis=0)
            result[name] = np.where(new < 0, cast(median, new.dtype), new)
            repaired.append(name)
    return repaired


def cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Saturate, so that a half-precision weight cannot round to infinity, nor a counter wrap."""
    if values.dtype == dtype:
        return values
    if dtype.kind == "f":
        values = np.clip(values, np.finfo(dtype).min, np.finfo(dtype).max)
    elif dtype.kind == "b":
        values = np.rint(values)
    else:
        limits = np.iinfo(dtype)
        values = np.rint(np.clip(values, limits.min, np.nextafter(float(limits.max), 0)))
    return np.asarray(values).astype(dtype)
