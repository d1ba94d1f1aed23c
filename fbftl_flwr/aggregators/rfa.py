"""Robust federated aggregation."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.linalg import (
    clip_factors,
    normalised,
    oversized_from,
    row_norms,
    shares_of,
    weighted_sum,
)
from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.methods.description import About, Method


def at_most_a_third(counts: Floats) -> Floats:
    """Lower the one or two largest counts until neither exceeds a third of the total."""
    if len(counts) < 3:
        return counts
    *rest, second, _ = np.sort(counts)
    lowered: Floats = np.minimum(counts, min(sum(rest), (sum(rest) + second) / 2))
    return lowered


@dataclass(frozen=True)
class Rfa(Method):
    """The geometric median, by smoothed Weiszfeld steps from the mean (Pillutla et al. 2022).

    Unlike the paper's, it withstands one reply. Oversized updates are shortened in the starting
    mean, from which a few steps could not return. No client weighs more than a third, because one
    with half of the weight is the geometric median.
    """

    about = About(
        "rfa",
        "Geometric median, with no client above a third of the weight.",
        source="Pillutla et al. 2022",
        assumes="Attackers are a minority.",
    )

    iterations: int = 4
    smoothing: float = 1e-5
    needs_start: ClassVar[bool] = False

    def aggregate(self, updates: Updates) -> Combined:
        counts, norms = at_most_a_third(updates.counts), row_norms(updates.differences)
        weights: Floats = normalised(counts) * clip_factors(norms, oversized_from(norms))
        centre = weighted_sum(updates.differences, weights)
        for _ in range(self.iterations):
            distances = row_norms(updates.differences, centre)
            weights = normalised(counts / np.maximum(self.smoothing, distances))
            centre = weighted_sum(updates.differences, weights)
        return Combined(centre, shares_of(weights, norms))
