"""A `Grid` whose node ids are partition numbers.

Flower's node ids are random, and change when a node reconnects. Behind this, strategies see the
same ids in every run and on every engine.
"""

import time
from abc import abstractmethod
from collections.abc import Iterable
from itertools import count

from flwr.app import ConfigRecord, Error, Message, Metadata, RecordDict
from flwr.serverapp import Grid

from fbftl_flwr.runtime.errors import RunError
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.result import Participant
from fbftl_flwr.wire.grid import PollingGrid, collect
from fbftl_flwr.wire.protocol import HELLO, PARTITION, resend


class Roster(PollingGrid):
    simulated: bool
    default_timeout: float

    def __init__(self, grid: Grid, scenario: Scenario) -> None:
        self.grid, self.scenario = grid, scenario
        self.timeout = scenario.clients.timeout or self.default_timeout
        self.participants: dict[int, Participant] = {}
        self.warnings: list[str] = []
        self.unbound: set[int] = set()  # Partitions that were held without a credential for them.
        # For each message that has no reply yet: its partition, and the node that it went to.
        self._unanswered: dict[str, tuple[int, int]] = {}
        self._undeliverable: dict[str, Message] = {}
        self._serial = count()

    @abstractmethod
    def assemble(self) -> None:
        """Wait until every partition has a node, and fill in `participants`."""

    @abstractmethod
    def nodes_by_partition(self) -> dict[int, int]:
        """The node that serves each partition now."""

    @property
    def attackers(self) -> list[int]:
        return sorted(p.partition for p in self.participants.values() if p.role == "attacker")

    def get_node_ids(self) -> Iterable[int]:
        """Absent clients too, so that who is sampled does not depend on who is connected."""
        return range(self.scenario.clients.count)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        nodes_by_partition = self.nodes_by_partition()
        if self._unanswered:
            self.pull_messages(list(self._unanswered))  # Late replies are of no use now.
        busy = set(self._unanswered.values())
        ids, routes, outgoing = [], [], []
        for message in messages:
            partition = message.metadata.dst_node_id
            if (node := nodes_by_partition.get(partition)) is None:
                ids.append(self._fail(partition, "not connected"))
            elif (partition, node) in busy:  # So a frozen client costs only one deadline.
                ids.append(self._fail(partition, "still has not answered an earlier message"))
            else:
                named = (
                    {PARTITION: ConfigRecord({"partition": partition})} if self.simulated else {}
                )
                outgoing.append(resend(message, named, node))
                routes.append((partition, node))
        pushed = set(self.grid.push_messages(outgoing)) if outgoing else set()
        for sent, route in zip(outgoing, routes, strict=True):
            if sent.metadata.message_id in pushed:
                self._unanswered[sent.metadata.message_id] = route
                ids.append(sent.metadata.message_id)
            else:
                ids.append(self._fail(route[0], "the message could not be delivered"))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        wanted = list(message_ids)
        replies = [self._undeliverable.pop(id_) for id_ in wanted if id_ in self._undeliverable]
        pending = [id_ for id_ in wanted if id_ in self._unanswered]
        for reply in self.grid.pull_messages(pending) if pending else ():
            answered = reply.metadata.reply_to_message_id
            if (route := self._unanswered.pop(answered, None)) is None:
                continue
            metadata = _reply_metadata(route[0], answered)
            if reply.has_error():
                replies.append(Message(error=reply.error, metadata=metadata))  # type: ignore[call-overload]
            else:
                replies.append(Message(content=reply.content, metadata=metadata))  # type: ignore[call-overload]
        return replies

    def _fail(self, partition: int, reason: str) -> str:
        id_ = f"undeliverable-{next(self._serial)}"
        metadata = _reply_metadata(partition, id_)
        self._undeliverable[id_] = Message(error=Error(0, reason), metadata=metadata)  # type: ignore[call-overload]
        return id_


class SimulatedRoster(Roster):
    """Any node can play any partition, so the number of nodes does not matter."""

    simulated = True
    default_timeout = 6 * 3600.0
    _started = False

    def assemble(self) -> None:
        for partition in self.get_node_ids():
            attacks = partition < self.scenario.attackers
            self.participants[partition] = Participant(
                partition=partition, role="attacker" if attacks else "honest"
            )

    def nodes_by_partition(self) -> dict[int, int]:
        if not self._started:  # Not sooner, so that Ray starts while the server pre-trains.
            self._await_first_reply()
        nodes = sorted(self.grid.get_node_ids())
        return {partition: nodes[partition % len(nodes)] for partition in self.get_node_ids()}

    def _await_first_reply(self) -> None:
        """Flower lists its nodes even when the workers behind them never start."""
        patience = self.scenario.clients.connect_timeout
        deadline = time.monotonic() + patience
        while not (nodes := list(self.grid.get_node_ids())) and time.monotonic() < deadline:
            time.sleep(0.05)
        content = RecordDict({PARTITION: ConfigRecord({"partition": 0})})
        hellos = [Message(content, node, HELLO) for node in nodes[:1]]
        self._started = bool(collect(self.grid, self.grid.push_messages(hellos), patience))
        if not self._started:
            raise RunError(f"No simulated node answered in clients.connect_timeout, {patience:g} s")


def _reply_metadata(partition: int, answered: str) -> Metadata:
    return Metadata(0, "", partition, 0, answered, "", time.time(), 0, "train")
