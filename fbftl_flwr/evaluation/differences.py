"""How much more often one model hits than another on the same images, with a 95% interval."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.evaluation.rates import Z_95
from fbftl_flwr.store.result import Difference, Rate


class Pairs(NamedTuple):
    """For each image, its id and whether each of the two models hit."""

    ids: NDArray[Any]
    first: NDArray[np.bool_]
    second: NDArray[np.bool_]


def paired(pairs: Pairs) -> Difference:
    """Bonett and Price's interval (2012), and McNemar's exact test."""
    n = len(pairs.ids)
    gained = int((pairs.first & ~pairs.second).sum())
    lost = int((~pairs.first & pairs.second).sum())
    value, centre = (gained - lost) / n, (gained - lost) / (n + 2)
    half = Z_95 * math.sqrt(((gained + lost + 2) / (n + 2) - centre**2) / (n + 2))
    return _difference(
        value, n, centre - half, centre + half, gained=gained, lost=lost, p=sign_test(gained, lost)
    )


def unpaired(first: Rate, second: Rate) -> Difference:
    """Newcombe's interval, for a run that kept only its rates. It is wider than it need be."""
    value = first.rate - second.rate
    low = value - math.hypot(first.rate - first.low, second.high - second.rate)
    high = value + math.hypot(first.high - first.rate, second.rate - second.low)
    return _difference(value, first.n, low, high)


def sign_test(gained: int, lost: int) -> float:
    """The chance of a split this uneven, if a changed answer is as likely to go either way."""
    n = gained + lost
    whole = math.lgamma(n + 1) - n * math.log(2)
    logs = (
        whole - math.lgamma(k + 1) - math.lgamma(n - k + 1) for k in range(min(gained, lost) + 1)
    )
    return min(1.0, 2 * sum(map(math.exp, logs)))


def across_seeds(
    each: Sequence[Difference], pairs: Sequence[Pairs] | None, *, new_seeds: bool = True
) -> Difference:
    """The mean difference. Its interval allows for other test images and, with `new_seeds`, for
    other seeds. Without `pairs`, the seeds are taken to share all of their images."""
    if len(each) == 1:
        return each[0]
    values = [difference.value for difference in each]
    value = statistics.fmean(values)
    half = _image_error(pairs) if pairs else statistics.fmean((d.high - d.low) / 2 for d in each)
    if new_seeds:
        from scipy.special import stdtrit

        error = statistics.stdev(values) / math.sqrt(len(values))
        half = math.hypot(half, float(stdtrit(len(values) - 1, 0.975)) * error)
    return _difference(value, min(d.n for d in each), value - half, value + half)


def _image_error(seeds: Sequence[Pairs]) -> float:
    """An image that several seeds scored counts once, since their answers to it are alike."""
    changes = [pairs.first.astype(float) - pairs.second for pairs in seeds]
    weighted = np.concatenate([(c - c.mean()) / (len(c) * len(seeds)) for c in changes])
    images, which = np.unique(np.concatenate([pairs.ids for pairs in seeds]), return_inverse=True)
    # As in `paired`, one more change each way keeps the interval open when none was seen.
    return Z_95 * math.sqrt(np.square(np.bincount(which, weighted)).sum() + 2 / len(images) ** 2)


def _difference(value: float, n: int, low: float, high: float, **counts: Any) -> Difference:
    low, high = max(-1.0, min(low, value)), min(1.0, max(high, value))
    return Difference(value=value, n=n, low=low, high=high, **counts)
