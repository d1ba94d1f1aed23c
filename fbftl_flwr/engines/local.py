"""Server and clients in one process, with no socket."""

import logging
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fbftl_flwr.client_app import build_client_app
from fbftl_flwr.client_app.host import ClientHost
from fbftl_flwr.engines.futures_grid import FuturesGrid, empty_context
from fbftl_flwr.runtime.compute import use_one_thread
from fbftl_flwr.runtime.cores import core_count
from fbftl_flwr.runtime.errors import brief
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.server_app.audit import Audit
from fbftl_flwr.store.result import Result
from fbftl_flwr.store.run_folder import OnRound
from fbftl_flwr.training.together import run_together
from fbftl_flwr.wire.flower_internals import CLIENT_APP_RAISED

log = logging.getLogger(__name__)


def answer(client_app: ClientApp, message: Message, context: Context) -> Message:
    """As in Flower, an exception becomes an error reply, and leaves the node's state as it was."""
    before = deepcopy(context.state)
    try:
        return deepcopy(client_app(message, context))
    except Exception as error:
        log.debug("Node %d failed", context.node_id, exc_info=True)
        context.state = before
        return Message(Error(CLIENT_APP_RAISED, brief(error)), reply_to=message)


class LocalGrid(FuturesGrid):
    """Runs any `ClientApp` on `nodes` nodes, as many at a time as there are cores."""

    def __init__(self, client_app: ClientApp, nodes: int) -> None:
        super().__init__()
        self.client_app = client_app
        self.contexts = {node: empty_context(node) for node in range(nodes)}
        for node, context in self.contexts.items():
            context.node_config = {"partition-id": node, "num-partitions": nodes}
        self._pool = ThreadPoolExecutor(core_count(), "fbftl-client", use_one_thread)

    def get_node_ids(self) -> Iterable[int]:
        return list(self.contexts)

    def deliver(self, message: Message) -> Future[Message]:
        context = self.contexts[message.metadata.dst_node_id]
        # Strategies put one content in all of a round's messages, and a mod may consume it.
        return self._pool.submit(answer, self.client_app, deepcopy(message), context)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


class _SharingGrid(LocalGrid):
    """For our own client app, which edits no message. Copies would add a sixth to a short round."""

    def deliver(self, message: Message) -> Future[Message]:
        context = self.contexts[message.metadata.dst_node_id]
        return self._pool.submit(self.client_app, message, context)


class _BatchingGrid(_SharingGrid):
    """For a GPU, on which a round's heads train as one batch."""

    _queued: list[tuple[Message, Future[Message]]]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        self._queued = []
        ids = super().push_messages(messages)
        calls = [partial(self.client_app, own, self.contexts[0]) for own, _ in self._queued]
        for (_, future), reply in zip(self._queued, run_together(calls), strict=True):
            future.set_result(reply)
        return ids

    def deliver(self, message: Message) -> Future[Message]:
        self._queued.append((message, future := Future[Message]()))
        return future


def run_local(
    scenario: Scenario, out: Path, *, resume: bool = False, on_round: OnRound | None = None
) -> Result:
    audit = Audit(scenario, out, resume=resume, on_round=on_round)
    host = ClientHost(scenario, simulated=True, data=audit.plan.data)
    on_cpu = audit.plan.pretrainer.initial.device.type == "cpu"
    client_app = build_client_app(lambda message, context: host)
    grid = _SharingGrid(client_app, nodes=1) if on_cpu else _BatchingGrid(client_app, nodes=1)
    try:
        return audit.run(grid, simulated=True)
    finally:
        grid.close()
