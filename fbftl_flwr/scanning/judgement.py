"""Which classes stand out. The limits come from the development sets of `bench_scan.py`."""

from collections.abc import Sequence

import numpy as np

from fbftl_flwr.runtime.errors import RunError
from fbftl_flwr.store.result import Rate
from fbftl_flwr.store.scan_result import ClassFinding, Limits

LEAST_SUCCESS = 0.5  # A trigger below this on held-out images counts as not found.
RATIO, RATIO_OF_TWO = 0.5, 0.2
# With two classes a backdoor shrinks both triggers, so among few a small size is enough.
FEW_CLASSES, SMALL_COVER = 4, 0.011


def limits_for(classes: int, pixels: int) -> Limits:
    return Limits(
        ratio=RATIO_OF_TWO if classes == 2 else RATIO,
        size=SMALL_COVER * pixels if classes <= FEW_CLASSES else None,
    )


def judge(
    classes: Sequence[str], sizes: Sequence[float], successes: Sequence[Rate], limits: Limits
) -> list[ClassFinding]:
    """A class is a suspect if its trigger works, and is far smaller than the others that work."""
    found = {own: sizes[own] for own, rate in enumerate(successes) if rate.rate >= LEAST_SUCCESS}
    if 2 * len(found) <= len(classes):
        raise RunError(
            f"The search found a trigger for only {len(found)} of {len(classes)} classes, however "
            "large, so it cannot judge this model. Its gradients may be hidden, as by rounding"
        )
    findings = []
    for label, (name, size, success) in enumerate(zip(classes, sizes, successes, strict=True)):
        # Some classes are easy to reach by nature, and the median would accuse them.
        ratio = size / float(np.quantile([found[own] for own in found if own != label], 0.25))
        is_small = size == min(found.values()) and size <= (limits.size or 0)
        findings.append(
            ClassFinding(
                name=name,
                size=size,
                ratio=ratio,
                success=success,
                found=label in found,
                suspect=label in found and (ratio <= limits.ratio or is_small),
            )
        )
    return findings
