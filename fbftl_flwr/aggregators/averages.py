"""Rules that average everyone, by the counts that clients claim."""

import math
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
from fbftl_flwr.runtime.errors import InputError


@dataclass(frozen=True)
class Mean:
    """FedAvg (McMahan et al. 2017)."""

    needs_start: ClassVar[bool] = False

    def aggregate(self, updates: Updates) -> Combined:
        shares = normalised(updates.counts)
        return Combined(weighted_sum(updates.differences, shares), shares)


@dataclass(frozen=True)
class Clip:
    """Mean of u / max(1, |u| / norm), plus N(0, noise²) once (Sun et al. 2019).

    No fixed norm suits every model, so the default is the round's median.
    """

    norm: float | None = None
    noise: float = 0.0

    def __post_init__(self) -> None:
        if self.noise < 0 or (self.norm is not None and self.norm <= 0):
            raise InputError("Clip needs a positive norm, and noise that is not negative")

    def aggregate(self, updates: Updates) -> Combined:
        norms = row_norms(updates.differences)
        bound = float(np.median(norms)) if self.norm is None else self.norm
        weights = normalised(updates.counts) * clip_factors(norms, bound)
        update = weighted_sum(updates.differences, weights)
        if self.noise:
            update += updates.rng.normal(0, self.noise, len(update))
        return Combined(update, shares_of(weights, norms))


def at_most_a_third(counts: Floats) -> Floats:
    """Lower the one or two largest counts until neither exceeds a third of the total."""
    if len(counts) < 3:
        return counts
    *rest, second, _ = np.sort(counts)
    lowered: Floats = np.minimum(counts, min(sum(rest), (sum(rest) + second) / 2))
    return lowered


@dataclass(frozen=True)
class Rfa:
    """The geometric median, by smoothed Weiszfeld steps from the mean (Pillutla et al. 2022).

    Unlike the paper's, it withstands one reply. Oversized updates are shortened in the starting
    mean, from which a few steps could not return. No client weighs more than a third, because one
    with half of the weight is the geometric median.
    """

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


@dataclass(frozen=True)
class Rlr:
    """The mean, reversed where |sum of signs| < threshold (Ozdayi et al. 2021).

    The default threshold is 40% of the updates, as in the authors' run with ten clients.
    """

    threshold: int | None = None

    @property
    def minimum(self) -> int:
        return self.threshold or 1

    def aggregate(self, updates: Updates) -> Combined:
        threshold = math.ceil(2 * len(updates) / 5) if self.threshold is None else self.threshold

        def agreement(block: Floats) -> Floats:
            votes: Floats = np.abs(np.sign(block).sum(axis=0))
            return votes

        mean = Mean().aggregate(updates)
        agreed = updates.differences.reduce_columns(agreement) >= threshold
        return Combined(np.where(agreed, mean.update, -mean.update), mean.shares)
