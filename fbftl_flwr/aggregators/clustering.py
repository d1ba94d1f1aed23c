"""Clustering a round's clients. They are few, so a library's cost for each call would dominate."""

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.matrix import Floats

Labels = NDArray[np.intp]  # -1 for a point in no cluster.

# HDBSCAN works with 1 / distance, so identical updates need a floor.
LEAST_DISTANCE = 1e-14
MAX_SHIFTS = 300


def distances_between(points: Floats, others: Floats) -> Floats:
    distances: Floats = np.array([np.linalg.norm(others - point, axis=1) for point in points])
    return distances


def equidistant(distances: Floats) -> bool:
    between = distances[~np.eye(len(distances), dtype=bool)]
    return bool(np.ptp(np.maximum(between, LEAST_DISTANCE)) <= LEAST_DISTANCE)


def density_clusters(distances: Floats, least_size: int) -> Labels:
    """By HDBSCAN, which may also find that all points form one cluster."""
    from hdbscan import HDBSCAN

    distances = np.maximum(distances, LEAST_DISTANCE).astype(np.float64)
    np.fill_diagonal(distances, 0)
    clusterer = HDBSCAN(
        min_cluster_size=least_size, min_samples=1, allow_single_cluster=True, metric="precomputed"
    )
    labels: Labels = clusterer.fit_predict(distances)
    return labels


def mean_shift(points: Floats) -> Labels:
    """With a flat kernel, whose radius is the mean distance within which half of the points lie.

    Clusters are numbered from the densest.
    """
    ordered = points[np.lexsort(points.T)]  # So that rounding does not depend on the order.
    neighbour = min(max(1, len(points) // 2 - 1), len(points) - 1)
    # The margin keeps equal points within reach of their own rounded mean.
    radius = np.sort(distances_between(ordered, ordered))[:, neighbour].mean() + 1e-12
    modes = ordered
    for _ in range(MAX_SHIFTS):
        near = distances_between(modes, ordered) <= radius
        previous, modes = modes, np.einsum("ij,jk", near, ordered) / near.sum(axis=1)[:, None]
        if np.array_equal(previous, modes):
            break
    overlap = distances_between(modes, modes) <= radius
    distinct: list[int] = []
    for mode in np.lexsort([*modes.T[::-1], near.sum(axis=1)])[::-1]:
        if not overlap[mode, distinct].any():
            distinct.append(mode)
    distances = distances_between(modes[distinct], points)
    return np.where(distances.min(axis=0) <= radius, distances.argmin(axis=0), -1)


def split_in_two(values: Floats) -> tuple[float, float]:
    """Exact 2-means on a line: the sum of squares left, and the upper cluster's lowest value."""
    ordered = np.sort(values)
    centred, lower = ordered - ordered.mean(), np.arange(1, len(values))
    explained = np.cumsum(centred)[:-1] ** 2 * len(values) / (lower * lower[::-1])
    best = explained.argmax()
    return max(0.0, float(np.square(centred).sum() - explained[best])), float(ordered[best + 1])
