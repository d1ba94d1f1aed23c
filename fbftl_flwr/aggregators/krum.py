"""Krum, which selects an update by its distances to the others."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.base import Combined, ToldAttackers, Updates
from fbftl_flwr.aggregators.linalg import gram, squared_distances, weighted_sum
from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.methods.description import About


def krum_ranking(distances: Floats, attackers: int) -> NDArray[np.intp]:
    """Best first, by the sum of squared distances to the n - f - 2 nearest others.

    With one neighbour, the closest pair always ties; the distance to all others decides.
    """
    neighbours = max(1, len(distances) - attackers - 2)
    ordered = np.sort(distances, axis=1)
    return np.lexsort([ordered.sum(axis=1), ordered[:, 1 : neighbours + 1].sum(axis=1)])


@dataclass(frozen=True)
class Krum(ToldAttackers):
    """The one best-ranked update (Blanchard et al. 2017)."""

    about = About(
        "krum",
        "Takes the update nearest its neighbours.",
        source="Blanchard et al. 2017",
        assumes="n > 2f + 2.",
    )

    @property
    def minimum(self) -> int:
        return 2 * self.attackers + 3

    def selected(self, count: int) -> int:
        return min(1, count)

    def aggregate(self, updates: Updates) -> Combined:
        self.require_enough(updates)
        ranking = krum_ranking(squared_distances(gram(updates.differences)), self.attackers)
        best = ranking[: self.selected(len(updates))]
        shares = np.zeros(len(updates))
        shares[best] = 1 / len(best)
        return Combined(weighted_sum(updates.differences, shares), shares)
