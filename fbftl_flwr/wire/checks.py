"""What makes a single reply unusable."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import brief
from fbftl_flwr.wire.records import view_npy

FLOAT32_MAX = float(np.finfo(np.float32).max)
VARIANCE_ENDING = "running_var"


class BadReplyError(ValueError):
    """Its message is the recorded reason."""


def check_count(claimed: object) -> float:
    if claimed is None:
        raise BadReplyError("no example count")
    if isinstance(claimed, bool) or not isinstance(claimed, Real):
        raise BadReplyError("example count is not a number")
    if claimed < 0:
        raise BadReplyError("negative example count")
    if not claimed < math.inf:
        raise BadReplyError("non-finite example count")
    return float(claimed) if claimed < 1e200 else 1e200  # Sums of counts must stay finite.


def check_arrays(encoded: Mapping[str, bytes] | None, model: Arrays) -> Arrays:
    """The reply's arrays, if they have the model's names and shapes, and usable values."""
    if encoded is None:
        raise BadReplyError("no arrays")
    if encoded.keys() != model.keys():
        odd = min(encoded.keys() ^ model.keys())
        kind = "missing" if odd in model else "unexpected"
        raise BadReplyError(f"wrong keys: {kind} {brief(odd, 80)}")
    arrays = {}
    for name, expected in model.items():
        try:
            array = view_npy(encoded[name])
        except ValueError as error:
            raise BadReplyError(f"{name} is unreadable") from error
        if array.shape != expected.shape:
            raise BadReplyError(f"wrong shape: {name} is {array.shape}, not {expected.shape}")
        # Noise added outside the strategy can make the model's own variances negative.
        if name.endswith(VARIANCE_ENDING) and array.min(initial=0) < expected.min(initial=0):
            raise BadReplyError(f"negative variance in {name}")
        arrays[name] = array
    check_values(arrays)
    return arrays


def check_values(arrays: Arrays) -> None:
    """One pass finds NaN, infinity and overflow alike."""
    total = 0.0
    with np.errstate(all="ignore"):
        for array in arrays.values():
            values = array.ravel("K")
            wide = (
                values
                if values.dtype.kind == "f" and values.itemsize >= 4
                else values.astype(float)
            )
            total += float(np.dot(wide, wide))
    if not total <= FLOAT32_MAX:
        finite = all(np.isfinite(array).all() for array in arrays.values())
        raise BadReplyError("squared norm past float32" if finite else "non-finite values")
