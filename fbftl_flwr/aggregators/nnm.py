"""Nearest-neighbour mixing."""

from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.base import ToldAttackers, Updates
from fbftl_flwr.aggregators.linalg import gram, squared_distances
from fbftl_flwr.aggregators.preaggregated import Mixed
from fbftl_flwr.methods.description import About


@dataclass(frozen=True)
class Nnm(ToldAttackers):
    """Replace each update by the mean of its n - f nearest, itself included (Allouah et al. 2023).

    Of two that are equally near, the earlier sender is taken.
    """

    about = About(
        "nnm",
        "Replaces each update by the mean of its n - f nearest.",
        source="Allouah et al. 2023",
        assumes="n > 2f.",
    )

    def preaggregate(self, updates: Updates) -> Mixed:
        self.require_enough(updates)
        products, keep = gram(updates.differences), len(updates) - self.attackers
        distances = squared_distances(products)
        np.fill_diagonal(distances, -1)
        ranks = distances.argsort(kind="stable").argsort()
        return Mixed.of(updates, (ranks < keep) / keep, norms=np.sqrt(np.diag(products)))
