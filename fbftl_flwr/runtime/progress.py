"""Progress as log lines, which read the same on a terminal and in Flower's log stream."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

log = logging.getLogger(__name__)

Item = TypeVar("Item")

FIRST_REPORT_SECONDS = 3.0
REPORT_SECONDS = 15.0


def track(items: Iterable[Item], total: int | None, task: str) -> Iterator[Item]:
    """Yield the items, reporting now and then. Quick tasks stay silent."""
    started = time.monotonic()
    due = started + FIRST_REPORT_SECONDS
    for done, item in enumerate(items, start=1):
        yield item
        now = time.monotonic()
        if now < due or done == total:
            continue
        due = now + REPORT_SECONDS
        if total is None:
            log.info("%s: %d so far", task, done)
        else:
            minutes, seconds = divmod(round((now - started) * (total - done) / done), 60)
            log.info("%s: %d%%, %d:%02d left", task, 100 * done // total, minutes, seconds)


class Stopwatch:
    def __init__(self) -> None:
        self._started, self.stages = time.perf_counter(), dict[str, float]()

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.stages[stage] = round(self.stages.get(stage, 0) + time.perf_counter() - started, 3)

    @property
    def total(self) -> float:
        return round(time.perf_counter() - self._started, 3)
