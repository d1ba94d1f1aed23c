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
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.runtime.errors import RunError

# Clients claim their own counts, so the server's matching effort needs a bound.
MAX_ROOT_EXAMPLES = 100_000


@dataclass(frozen=True)
class FLTrust(Method):
    """Weigh each update by max(0, its cosine with the server's own), rescaled to that one's norm.

    `train_on_root(arrays, updates)` returns the global arrays after training on the server's clean
    data. Its update sets the step size, so it should take as many steps as a client does. Without
    it, the server context repeats its root set until it takes as many as the median client.
    """

    about = About(
        "fltrust",
        "Weighs by agreement with the server's own update.",
        source="Cao et al. 2021",
        assumes="The server has clean data.",
        needs=("public",),
    )

    train_on_root: Callable[[Arrays, Updates], Arrays] | None = None
    root_images: int = setting(100, "Public images in FLTrust's root set.", ge=1, le=1024)

    def aggregate(self, updates: Updates) -> Combined:
        copies = {name: array.copy() for name, array in updates.model.items()}
        trained = updates.layout.flatten((self.train_on_root or self._train)(copies, updates))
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

    def _train(self, arrays: Arrays, updates: Updates) -> Arrays:
        examples = int(np.clip(np.median(updates.counts), 1, MAX_ROOT_EXAMPLES))
        return updates.server.train(arrays, self.root_images, examples, updates.rng)
