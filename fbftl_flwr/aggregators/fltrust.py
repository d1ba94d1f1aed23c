"""FLTrust (Cao et al. 2021)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.linalg import (
    inner_products,
    normalised,
    reciprocal,
    row_norms,
    weighted_sum,
)
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import RunError


@dataclass(frozen=True)
class FLTrust:
    """Weigh each update by max(0, its cosine with the server's own), rescaled to that one's norm.

    `train_on_root(arrays, updates)` returns the global arrays after training on the server's clean
    data. Its update sets the step size, so it should take as many steps as a client does.
    """

    train_on_root: Callable[[Arrays, Updates], Arrays]

    def aggregate(self, updates: Updates) -> Combined:
        copies = {name: array.copy() for name, array in updates.model.items()}
        trained = updates.layout.flatten(self.train_on_root(copies, updates))
        root = trained.astype(np.float64) - updates.layout.flatten(updates.model)
        if not np.isfinite(root).all():
            raise RunError("FLTrust: the server's own training diverged")
        inverse_norms = reciprocal(row_norms(updates.differences))
        # The root's norm is common to all cosines, and drops out of the shares.
        trust = np.maximum(0, inner_products(updates.differences, root) * inverse_norms)
        shares = normalised(trust)
        directions = weighted_sum(updates.differences, shares * inverse_norms)
        note = "" if shares.any() else "no update agreed with the server's; the model is unchanged"
        return Combined(directions * float(np.sqrt(np.square(root).sum())), shares, note)
