"""Finding out which partition each deployed node holds, and whether it runs the same scenario."""

import json
import logging
import time
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from pydantic import ValidationError

from fbftl_flwr.assembly.agreement import Greeting, attack_settings, shared_settings
from fbftl_flwr.assembly.data import FederationData
from fbftl_flwr.assembly.outline import DataOutline
from fbftl_flwr.runtime.errors import InputError, RunError, brief
from fbftl_flwr.scenario.keys import first_difference
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.server_app.roster import Roster
from fbftl_flwr.store.result import Participant
from fbftl_flwr.wire import protocol
from fbftl_flwr.wire.grid import collect
from fbftl_flwr.wire.records import to_record

log = logging.getLogger(__name__)

# How long a round waits for a node that has just come back to say who it is.
GREETING_SECONDS = 5.0


class _PartitionError(InputError):
    pass


class _PartitionTakenError(_PartitionError):
    def __init__(self, partition: int, holder: int) -> None:
        super().__init__(f"Two nodes claim partition {partition}")
        self.partition, self.holder = partition, holder


class DeployedRoster(Roster):
    """A grid with a `dismiss` method can send a misconfigured client away and wait for another.

    On any other, such a node fails the run before it starts. A grid may also tell which one
    partition a node's token admits (`partition_of`), and give up on a dropped node (`release`).
    """

    simulated = False
    default_timeout = 600.0

    def __init__(self, grid: Grid, scenario: Scenario, data: FederationData) -> None:
        super().__init__(grid, scenario)
        self._outline = DataOutline.of(scenario, data)
        self._dismiss = getattr(grid, "dismiss", None)
        self._partition_of = getattr(grid, "partition_of", lambda node: None)
        self._release = getattr(grid, "release", lambda node: False)
        self._nodes: dict[int, int] = {}
        self._greeted: set[int] = set()
        self._greetings: dict[str, int] = {}
        # Hellos that ask whether a partition's holder is alive, each with the node that wants it.
        self._probes: dict[str, tuple[int, _PartitionTakenError]] = {}
        self._refusal: InputError | None = None
        self._assembled = False

    def assemble(self) -> None:
        clients = self.scenario.clients
        log.info("Waiting for %d clients", clients.count)
        deadline = time.monotonic() + clients.connect_timeout
        while absent := self._absent():
            # Once every node has answered, the advice can name a partition that is really free.
            if self._refusal and self._dismiss is None and not (self._greetings or self._probes):
                raise InputError(self._explain(self._refusal))
            if time.monotonic() > deadline:
                raise RunError(
                    f"After clients.connect_timeout, {clients.connect_timeout:g} s, no client "
                    f"holds partition {brief(', '.join(map(str, absent)), 80)}. "
                    + (self._explain(self._refusal) if self._refusal else self._advice())
                )
            time.sleep(0.1)
        self._assembled = True

    def _absent(self) -> list[int]:
        """Partitions with no node, or with one that has yet to show that it is alive."""
        free = set(self.get_node_ids()) - self.nodes_by_partition().keys()
        return sorted(free | {taken.partition for _, taken in self._probes.values()})

    def nodes_by_partition(self) -> dict[int, int]:
        connected = set(self.grid.get_node_ids())
        self._nodes = {held: node for held, node in self._nodes.items() if node in connected}
        self._greeted &= connected
        newcomers = sorted(connected - self._greeted)
        self._greeted.update(newcomers)
        self._greetings |= self._say_hello(newcomers)
        patience = GREETING_SECONDS if newcomers else 0
        for reply in collect(self.grid, list(self._greetings), patience):
            node = self._greetings.pop(reply.metadata.reply_to_message_id)
            try:
                self._admit(node, reply)
            except _PartitionTakenError as error:
                self._probes |= dict.fromkeys(self._say_hello([error.holder]), (node, error))
            except InputError as error:
                self._refuse(node, error)
        self._settle_claims(connected, patience)
        return self._nodes

    def _say_hello(self, nodes: list[int]) -> dict[str, int]:
        if not nodes:
            return {}
        content = RecordDict({protocol.OUTLINE: to_record(self._outline.to_arrays())})
        hellos = [Message(content, node, protocol.HELLO) for node in nodes]
        return dict(zip(self.grid.push_messages(hellos), nodes, strict=False))

    def _settle_claims(self, connected: set[int], patience: float) -> None:
        """A crashed node stays listed for a while, so only its answer refuses a second claim."""
        replies = collect(self.grid, list(self._probes), patience)
        answered = {reply.metadata.reply_to_message_id: reply.has_content() for reply in replies}
        for probe, (node, error) in list(self._probes.items()):
            if answered.get(probe):
                self._refuse(node, error)
            elif probe in answered or error.holder not in connected:
                self._greeted.discard(node)  # It is greeted again, and may find its place free.
            else:
                continue
            del self._probes[probe]

    def _refuse(self, node: int, error: InputError) -> None:
        self._refusal = error
        log.warning("Refused a client: %s", error)
        if self._dismiss is not None:
            self._dismiss(node, self._explain(error))

    def _admit(self, node: int, reply: Message) -> None:
        if reply.has_error():
            raise InputError(f"A node could not start: {brief(reply.error.reason)}")
        try:
            greeting = Greeting.model_validate_json(
                str(reply.content.config_records[protocol.REPORT]["greeting"])
            )
        except (KeyError, ValidationError) as error:
            raise InputError("A node does not run this version of the client app") from error
        partition = self._check_partition(node, greeting.partition)
        if greeting.problem:
            raise InputError(f"Client {partition}: {brief(greeting.problem)}")
        ours = shared_settings(self.scenario, own_data=greeting.own_data)
        if key := first_difference(ours, greeting.settings):
            raise InputError(
                f"Client {partition} has {_assignment(key, greeting.settings)}, but the server has "
                f"{_assignment(key, ours)}; give both the same scenario"
            )
        if not greeting.own_data and greeting.split_digest != self._outline.split_digest:
            raise InputError(
                f"Client {partition} divides the data differently from the server; give both the "
                "same data.source and data.public, and the same versions of fbftl-flwr and NumPy"
            )
        participant = Participant(
            partition=partition,
            role=greeting.role,
            own_data=greeting.own_data,
            test_copies=greeting.test_copies,
        )
        if self._assembled and self.participants[partition] != participant:
            raise InputError(f"Client {partition} came back with another role or other data")
        if self._partition_of(node) != partition:
            self.unbound.add(partition)
        self.participants[partition], self._nodes[partition] = participant, node
        scored = attack_settings(self.scenario)
        if greeting.role == "attacker" and (key := first_difference(scored, greeting.attack)):
            self.warnings.append(
                f"Client {partition} attacks with {_assignment(key, greeting.attack)}, but the "
                f"server scores {_assignment(key, scored)}."
            )
        log.info("Client %d joined%s", partition, " with its own data" * greeting.own_data)

    def _check_partition(self, node: int, partition: int | None) -> int:
        count = self.scenario.clients.count
        if partition is None:
            problem = "A node has no partition id"
        elif not 0 <= partition < count:
            problem = f"Partition {partition} is out of range, as clients.count is {count}"
        elif (admitted := self._partition_of(node)) not in (None, partition):
            raise InputError(f"A node claims partition {partition} with the token for {admitted}")
        elif partition in self._nodes and not self._release(self._nodes[partition]):
            raise _PartitionTakenError(partition, self._nodes[partition])
        else:
            return partition
        raise _PartitionError(problem)

    def _explain(self, refusal: InputError) -> str:
        return (
            f"{refusal}. {self._advice()}" if isinstance(refusal, _PartitionError) else str(refusal)
        )

    def _advice(self) -> str:
        count = self.scenario.clients.count
        partition = next((free for free in range(count) if free not in self._nodes), count - 1)
        option = f'--node-config "partition-id={partition} num-partitions={count}"'
        if self._dismiss is not None:
            option = f"--partition {partition}"
        return f"Give each its own id from 0 to {count - 1}, as in {option}"


def _assignment(key: str, settings: dict[str, Any]) -> str:
    return brief(f"{key}={json.dumps(settings.get(key))}", 100)
