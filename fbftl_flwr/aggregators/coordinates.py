"""Sorting each coordinate and averaging a run of the sorted values, as several rules do."""

from collections.abc import Callable

import numpy as np

from fbftl_flwr.aggregators.base import Combined
from fbftl_flwr.aggregators.linalg import normalised
from fbftl_flwr.aggregators.matrix import Differences, Floats
from fbftl_flwr.aggregators.sorting import sorted_columns

# Shares are only a diagnostic, so on large models they come from evenly spaced coordinates.
SHARE_COORDINATES = 2048

# Sorted values, one coordinate to a row, in; the run to average out.
Window = Callable[[Floats], Floats]


def middle(ordered: Floats, keep: int) -> Floats:
    drop = (ordered.shape[1] - keep) // 2
    return ordered[:, drop : drop + keep]


def medians(ordered: Floats) -> Floats:
    """The middle value, or the middle two."""
    return middle(ordered, keep=2 - ordered.shape[1] % 2)


def around_median(ordered: Floats, keep: int) -> Floats:
    """The values nearest the median are adjacent, so only the run's start must be found."""
    count = ordered.shape[1]
    twice_median = ordered[:, (count - 1) // 2, None] + ordered[:, count // 2, None]
    starts = np.count_nonzero(ordered[:, : count - keep] + ordered[:, keep:] < twice_median, axis=1)
    runs = np.lib.stride_tricks.sliding_window_view(ordered, keep, axis=1)
    nearest: Floats = runs[np.arange(len(ordered)), starts]
    return nearest


def window_means(rows: Differences, window: Window) -> Floats:
    def average(block: Floats) -> Floats:
        values = window(sorted_columns(block))
        mean: Floats = np.einsum("ij->i", values) / values.shape[1]
        return mean

    return rows.reduce_columns(average)


def average_window(rows: Differences, window: Window) -> Combined:
    sample = rows.columns(slice(None, None, -(-rows.width // SHARE_COORDINATES)))
    ordered = sorted_columns(sample.copy())
    bounds = window(ordered)
    inside = (sample >= bounds[:, 0].copy()) & (sample <= bounds[:, -1].copy())
    # Coordinates on which all agree, such as those of dead units, say nothing about anyone.
    contested = ordered[:, 0] < ordered[:, -1]
    weights = (contested if contested.any() else 1) / inside.sum(axis=0)
    shares = normalised(np.einsum("ij,j->i", inside, weights))
    return Combined(window_means(rows, window), shares)
