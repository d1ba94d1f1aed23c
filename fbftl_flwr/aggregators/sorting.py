"""Sorting every column of a block."""

from functools import cache

import numpy as np

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.runtime.cores import spans

# Up to here, NumPy's cost for each call outweighs a network's extra comparisons.
NETWORK_ROWS = 16
TRANSPOSED_ROWS = 100  # Reading down more rows at once misses the processor's caches.


def sorted_columns(block: Floats) -> Floats:
    """Each column as a sorted row. The block is overwritten."""
    if len(block) > NETWORK_ROWS:
        ordered = np.empty(block.shape[::-1], block.dtype)
        for part in spans(len(block), TRANSPOSED_ROWS):
            ordered[:, part] = block[part].T
        ordered.sort(axis=1)  # Vectorised, and several times faster than np.median's partition.
        return ordered
    *rows, spare = *block, np.empty_like(block[0])
    for low, high in merge_exchanges(len(block)):
        np.minimum(rows[low], rows[high], out=spare)
        np.maximum(rows[low], rows[high], out=rows[high])
        rows[low], spare = spare, rows[low]
    return np.array(rows).T


@cache
def merge_exchanges(count: int) -> list[tuple[int, int]]:
    """The comparisons of Batcher's odd-even merge sort, in order."""
    pairs: list[tuple[int, int]] = []
    for run in (2**power for power in range((count - 1).bit_length())):
        for gap in (run >> shift for shift in range(run.bit_length())):
            for start in range(gap % run, count - gap, 2 * gap):
                lows = range(start, min(start + gap, count - gap))
                pairs += [(i, i + gap) for i in lows if i // (2 * run) == (i + gap) // (2 * run)]
    return pairs
