"""Rules that select updates by their distances to the others."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.base import Combined, ToldAttackers, Updates
from fbftl_flwr.aggregators.coordinates import around_median, average_window
from fbftl_flwr.aggregators.linalg import gram, squared_distances, weighted_sum
from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.runtime.errors import InputError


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


@dataclass(frozen=True)
class MultiKrum(Krum):
    """The unweighted mean of the `keep` best-ranked updates, n - f by default."""

    keep: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep is not None and self.keep < 1:
            raise InputError(f"keep must be at least 1, but is {self.keep}")

    @property
    def minimum(self) -> int:
        return max(super().minimum, (self.keep or 0) + self.attackers)

    def selected(self, count: int) -> int:
        return self.keep or count - self.attackers


@dataclass(frozen=True)
class Bulyan(ToldAttackers):
    """Select n - 2f updates by repeated Krum, then average the n - 4f values nearest each
    coordinate's median (El Mhamdi et al. 2018)."""

    @property
    def minimum(self) -> int:
        return 4 * self.attackers + 3

    def aggregate(self, updates: Updates) -> Combined:
        self.require_enough(updates)
        distances = squared_distances(gram(updates.differences))
        left = np.arange(len(updates))
        while len(left) > 2 * self.attackers:
            winner = krum_ranking(distances[left][:, left], self.attackers)[0]
            left = np.delete(left, winner)
        selected = np.setdiff1d(np.arange(len(updates)), left)
        keep = len(selected) - 2 * self.attackers
        rows = updates.differences.of_rows(selected)
        combined = average_window(rows, partial(around_median, keep=keep))
        shares = np.zeros(len(updates))
        shares[selected] = combined.shares
        return Combined(combined.update, shares)
