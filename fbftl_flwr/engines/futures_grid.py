"""A `Grid` whose replies are futures in this process."""

import uuid
from abc import abstractmethod
from collections.abc import Iterable
from concurrent.futures import Future, wait

from flwr.app import Context, Message, RecordDict
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fbftl_flwr.wire.grid import PollingGrid

PULL_WAIT_SECONDS = 0.25


def name_this_process() -> None:
    """`Message` cannot be built until these are set."""
    if TaskIdentity._run_id is None:
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


class FuturesGrid(PollingGrid):
    def __init__(self) -> None:
        name_this_process()
        self.set_run(Run.create_empty(TaskIdentity.run_id))
        self._replies: dict[str, Future[Message]] = {}

    @abstractmethod
    def deliver(self, message: Message) -> Future[Message]: ...

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            message.metadata.__dict__["_message_id"] = id_ = uuid.uuid4().hex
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
