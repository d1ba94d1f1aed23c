"""The cores that this process may use, and dividing work among them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Output = TypeVar("Output")

# Fewer items than this do not repay starting a thread.
ITEMS_A_THREAD = 4


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def spans(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def map_on_cores(function: Callable[[Item], Output], items: Sequence[Item]) -> list[Output]:
    """For NumPy work, which lets go of the interpreter. The order is kept."""
    workers = max(1, min(core_count(), len(items) // ITEMS_A_THREAD))
    size = max(1, -(-len(items) // workers))

    def run(start: int) -> list[Output]:
        return [function(item) for item in items[start : start + size]]

    if workers == 1:
        return run(0)
    with ThreadPoolExecutor(workers - 1) as pool:
        others = pool.map(run, range(size, len(items), size))
        return run(0) + [output for outputs in others for output in outputs]
