"""Krum, which selects an update by its distances to the others."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.base import Combined, ToldAttackers, Updates
from fbftl_flwr.aggregators.distances import distance_bounds, exact_distances
from fbftl_flwr.aggregators.linalg import weighted_sum
from fbftl_flwr.aggregators.matrix import Differences, Floats
from fbftl_flwr.methods.description import About


def krum_ranking(distances: Floats, attackers: int) -> NDArray[np.intp]:
    """Best first, by the sum of squared distances to the n - f - 2 nearest others.

    With one neighbour, the closest pair always ties; the distance to all others decides.
    """
    ordered = np.sort(distances, axis=1)
    return np.lexsort([ordered.sum(axis=1), _scores(ordered, attackers)])


def _scores(ordered: Floats, attackers: int) -> Floats:
    neighbours = max(1, ordered.shape[1] - attackers - 2)
    scores: Floats = ordered[:, 1 : neighbours + 1].sum(axis=1)
    return scores


def krum_selection(rows: Differences, attackers: int, count: int) -> NDArray[np.intp]:
    """The best `count`. Only those that rounding could move past the cut are measured exactly."""
    low, high = (_scores(np.sort(bound, axis=1), attackers) for bound in distance_bounds(rows))
    sure = (low <= high[:, None]).sum(axis=1) <= count
    close = np.flatnonzero(~sure & ((high < low[:, None]).sum(axis=1) < count))
    if left := count - sure.sum():
        sure[close[krum_ranking(exact_distances(rows, close), attackers)[:left]]] = True
    return np.flatnonzero(sure)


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
        best = krum_selection(updates.differences, self.attackers, self.selected(len(updates)))
        shares = np.zeros(len(updates))
        shares[best] = 1 / len(best)
        return Combined(weighted_sum(updates.differences, shares), shares)
