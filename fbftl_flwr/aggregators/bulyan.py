"""Bulyan."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fbftl_flwr.aggregators.base import Combined, ToldAttackers, Updates
from fbftl_flwr.aggregators.coordinates import around_median, average_window
from fbftl_flwr.aggregators.krum import krum_ranking
from fbftl_flwr.aggregators.linalg import gram, squared_distances
from fbftl_flwr.methods.description import About


@dataclass(frozen=True)
class Bulyan(ToldAttackers):
    """Select n - 2f updates by repeated Krum, then average the n - 4f values nearest each
    coordinate's median (El Mhamdi et al. 2018)."""

    about = About(
        "bulyan",
        "Repeated Krum, then around the median.",
        source="El Mhamdi et al. 2018",
        assumes="n > 4f + 2.",
    )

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
