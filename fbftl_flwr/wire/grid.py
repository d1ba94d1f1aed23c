"""The part of Flower's `Grid` that is the same for all of ours."""

import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

POLL_SECONDS = 0.02


class PollingGrid(Grid):
    """Subclasses supply `get_node_ids`, `push_messages` and `pull_messages`."""

    _run: Any

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return collect(self, self.push_messages(messages), timeout)


def collect(grid: Grid, message_ids: Iterable[str], timeout: float | None) -> list[Message]:
    """Gather replies until all are in or time is up. Flower's own loops sleep for up to 3 s."""
    waiting, replies = set(message_ids), []
    started = time.monotonic()
    while waiting:
        polled = time.monotonic()
        for reply in grid.pull_messages(list(waiting)):
            waiting.discard(reply.metadata.reply_to_message_id)
            replies.append(reply)
        waited = time.monotonic() - started
        if not waiting or (timeout is not None and waited >= timeout):
            break
        pause = min(0.25, max(POLL_SECONDS, waited / 20))
        time.sleep(max(0.0, polled + pause - time.monotonic()))
    return replies
