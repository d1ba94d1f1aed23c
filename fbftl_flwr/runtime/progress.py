"""Progress as log lines, which read the same on a terminal and in Flower's log stream."""

import logging
import time
from collections.abc import Iterable, Iterator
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
