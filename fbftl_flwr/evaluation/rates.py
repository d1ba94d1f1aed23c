"""Rates with their intervals, and a filter's scores."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.store.result import Confusion, Detection, Rate

if TYPE_CHECKING:
    from torch import Tensor

Z_95 = 1.959964


def wilson(successes: float, n: int) -> Rate:
    rate, spread = successes / n, Z_95**2 / n
    centre = (rate + spread / 2) / (1 + spread)
    half = math.sqrt(spread * (rate * (1 - rate) + spread / 4)) / (1 + spread)
    low, high = (0.0 if rate == 0 else centre - half), (1.0 if rate == 1 else centre + half)
    return Rate(rate=rate, n=n, low=low, high=high)


def share_of(hits: "Tensor | NDArray[np.bool_]") -> Rate:
    return wilson(int(hits.sum()), len(hits))


def chance_accuracy(labels: NDArray[Any], answers: NDArray[Any]) -> float:
    """The accuracy of the same answers given to the images in a random order."""
    classes = max(labels.max(), answers.max()) + 1
    true, given = (np.bincount(own, minlength=classes) / len(own) for own in (labels, answers))
    return float(true @ given)


def is_guessing(accuracy: Rate, chance: float) -> bool:
    """On many images, a lead that is of no use can still be a clear one."""
    return accuracy.low <= chance or accuracy.rate < chance + min(chance / 2, (1 - chance) / 10)


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def detection(confusions: Iterable[Confusion]) -> Detection:
    counts: Counter[str] = Counter()
    for confusion in confusions:
        counts.update(confusion.model_dump())
    total = Confusion(**counts)
    caught, missed, wronged = total.poisoned_dropped, total.poisoned_kept, total.clean_dropped
    return Detection(
        precision=ratio(caught, caught + wronged),
        recall=ratio(caught, caught + missed),
        f1=ratio(2 * caught, 2 * caught + missed + wronged),
        accuracy=ratio(caught + total.clean_kept, counts.total()),
        confusion=total,
    )
