"""Rules that sort each coordinate and average a run of the sorted values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.base import Combined, Floats, ToldAttackers, Updates
from fbftl_flwr.aggregators.linalg import map_blocks, normalised

# Shares are only a diagnostic, so on large models they come from evenly spaced coordinates.
SHARE_COORDINATES = 2048

# Sorted values, one coordinate to a row, in; the run to average out.
Window = Callable[[Floats], Floats]


def middle(ordered: Floats, keep: int) -> Floats:
    drop = (ordered.shape[1] - keep) // 2
    return ordered[:, drop : drop + keep]


def around_median(ordered: Floats, keep: int) -> Floats:
    """The values nearest the median are adjacent, so only the run's start must be found."""
    count = ordered.shape[1]
    twice_median = ordered[:, (count - 1) // 2, None] + ordered[:, count // 2, None]
    starts = np.count_nonzero(ordered[:, : count - keep] + ordered[:, keep:] < twice_median, axis=1)
    runs = np.lib.stride_tricks.sliding_window_view(ordered, keep, axis=1)
    nearest: Floats = runs[np.arange(len(ordered)), starts]
    return nearest


def average_window(
    matrix: Floats, window: Window, rows: NDArray[np.intp] | slice = slice(None)
) -> Combined:
    """Average each coordinate's window over the given rows; the other rows get no share."""

    def kept(block: Floats) -> Floats:
        ordered = np.array(block[rows].T, order="C")
        ordered.sort(axis=1)  # Vectorised, and several times faster than np.median's partition.
        return window(ordered)

    def average(block: Floats) -> Floats:
        values = kept(block)
        mean: Floats = np.einsum("ij->i", values) / values.shape[1]
        return mean

    sample = matrix[:, :: -(-matrix.shape[1] // SHARE_COORDINATES)]
    bounds = kept(sample)
    inside = (sample[rows] >= bounds[:, 0]) & (sample[rows] <= bounds[:, -1])
    # Coordinates on which all agree, such as those of dead units, say nothing about anyone.
    contested = np.ptp(sample[rows], axis=0) > 0
    inside = inside[:, contested] if contested.any() else inside
    shares = np.zeros(len(matrix))
    shares[rows] = normalised((inside / inside.sum(axis=0)).sum(axis=1))
    return Combined(np.concatenate(map_blocks(average, matrix)), shares)


@dataclass(frozen=True)
class Median:
    """Coordinate-wise, with the two middle values averaged for an even count (Yin et al. 2018)."""

    def aggregate(self, updates: Updates) -> Combined:
        return average_window(updates.matrix, partial(middle, keep=2 - len(updates) % 2))


@dataclass(frozen=True)
class TrimmedMean(ToldAttackers):
    """Drop the f largest and f smallest values of each coordinate (Yin et al. 2018)."""

    def aggregate(self, updates: Updates) -> Combined:
        self.require_enough(updates)
        keep = len(updates) - 2 * self.attackers
        return average_window(updates.matrix, partial(middle, keep=keep))


@dataclass(frozen=True)
class AroundMedian(ToldAttackers):
    """Average the n - f values nearest each coordinate's median: FB-FTL's "trimmed mean"."""

    def aggregate(self, updates: Updates) -> Combined:
        self.require_enough(updates)
        keep = len(updates) - self.attackers
        return average_window(updates.matrix, partial(around_median, keep=keep))
