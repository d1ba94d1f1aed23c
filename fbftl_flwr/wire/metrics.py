"""Averaging the metrics of clients that may report anything."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fbftl_flwr.runtime.errors import brief

log = logging.getLogger(__name__)

Output = TypeVar("Output")


def call_guarded(function: Callable[..., Output], *arguments: object) -> Output | None:
    """Call an app's own metrics function. A client must not end the run by leaving a metric out."""
    try:
        return function(*arguments)
    except Exception as error:
        log.warning("The metrics function failed on this round's replies: %s", brief(error))
        return None


def average_metrics(
    reports: Sequence[Mapping[str, object]], weights: Sequence[float], *, robust: bool
) -> dict[str, Any]:
    """Average each metric over the clients that gave finite values of its commonest length.

    If `robust`, most clients must have given it, and it stays in the middle half of their values.
    """
    groups: dict[str, dict[tuple[int, ...], list[tuple[np.ndarray, float]]]] = defaultdict(dict)
    for report, weight in zip(reports, weights, strict=True):
        for name, value in report.items():
            values = np.asarray(value)
            if values.dtype.kind in "iuf" and np.isfinite(values).all():
                groups[name].setdefault(values.shape, []).append((values, weight))
    averages = {}
    for name, by_shape in groups.items():
        reported, counts = zip(*max(by_shape.values(), key=len), strict=True)
        if robust and 2 * len(reported) <= len(reports):
            continue
        values = np.array(reported, dtype=float)
        mean = np.tensordot(np.array(counts) / sum(counts), values, 1)
        if robust and len(values) >= 3:
            ordered, outer = np.sort(values, axis=0), max(1, len(values) // 4)
            mean = np.clip(mean, ordered[outer], ordered[-1 - outer])
        averages[name] = mean.tolist()
    return averages
