"""The one path by which a repair reaches a model."""

from collections.abc import Mapping

import numpy as np

from fbftl_flwr.defenses.base import Repair
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import RunError
from fbftl_flwr.training.server_context import ServerContext


def repaired(repair: Repair, server: ServerContext, arrays: Arrays) -> Arrays:
    """`arrays` stay as they are, whatever the repair does to its copy."""
    own = repair.repair({name: array.copy() for name, array in arrays.items()}, server)
    title = f"defense.repair: {type(repair).__name__}"
    if (
        not isinstance(own, Mapping)
        or own.keys() != arrays.keys()
        or any(np.shape(own[name]) != array.shape for name, array in arrays.items())
    ):
        raise RunError(f"{title} must return arrays of the names and shapes that it was given")
    result = {name: np.asarray(own[name], array.dtype, "C") for name, array in arrays.items()}
    if not all(np.isfinite(array).all() for array in result.values()):
        raise RunError(f"{title} left non-finite weights")
    return result
