"""A `Grid` whose replies are futures in this process."""

import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import TypeVar

from flwr.app import Context, Message, RecordDict

from fbftl_flwr.wire.flower_internals import empty_run, name_this_process, set_message_id
from fbftl_flwr.wire.grid import PollingGrid

PULL_WAIT_SECONDS = 0.25

Given = TypeVar("Given")
Made = TypeVar("Made")


class FuturesGrid(PollingGrid):
    def __init__(self) -> None:
        name_this_process()
        self.set_run(empty_run())
        self._replies: dict[str, Future[Message]] = {}

    @abstractmethod
    def deliver(self, message: Message) -> Future[Message]: ...

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            set_message_id(message, id_ := uuid.uuid4().hex)
            self._replies[id_] = self.deliver(message)
            ids.append(id_)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Waits a moment for all of them, so that a quick round never sleeps."""
        futures = {id_: self._replies[id_] for id_ in message_ids}
        wait(futures.values(), timeout=PULL_WAIT_SECONDS)
        return [self._replies.pop(id_).result() for id_, future in futures.items() if future.done()]


def empty_context(node: int = 0) -> Context:
    return Context(run_id=0, node_id=node, node_config={}, state=RecordDict(), run_config={})


def mapped(future: Future[Given], function: Callable[[Future[Given]], Made]) -> Future[Made]:
    result = Future[Made]()

    def finish(done: Future[Given]) -> None:
        try:
            result.set_result(function(done))
        except Exception as error:
            result.set_exception(error)

    future.add_done_callback(finish)
    return result
