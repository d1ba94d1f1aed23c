"""The app's ClientApp on its nodes: seeded, watched, and poisoned where they are hostile."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from flwr.app import Context, Message, RecordDict
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fbftl_flwr.app_audit.encoding import value_range
from fbftl_flwr.app_audit.poisoning import Attacker, Poisoning
from fbftl_flwr.app_audit.randomness import seeded
from fbftl_flwr.app_audit.workspace import Workspace
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.engines.futures_grid import FuturesGrid, empty_context
from fbftl_flwr.engines.local import answer
from fbftl_flwr.runtime.errors import RunError, brief


@dataclass(frozen=True)
class Orders:
    """What the audit wants of a node while it trains. The app never sees them."""

    shapes: dict[str, tuple[int, ...]]  # Of the network's state, by which it is recognised.
    wanted: list[str]  # The arrays to report, which the app does not send.
    poison: bool = False
    trigger: Tensor | None = None  # What a `PerRoundAttack` has learned so far.
    trial: bool = False  # Whether the node forgets this message, as if it had never come.


@dataclass
class Observed:
    trained: int = 0
    poisoned: int = 0
    called: bool = False  # Whether it trained by calling the whole network.
    # The range of values in the first batch that the network was fed, and that we could poison.
    fed: tuple[float, float] | None = None
    loaded: tuple[float, float] | None = None
    state: Arrays = field(default_factory=dict)


Answer = tuple[Message, Observed]


class Cluster(Protocol):
    def submit(self, message: Message, orders: Orders | None = None) -> Future[Answer]: ...


class Nodes:
    """Made inside the workspace. The generators are global, so nodes run one at a time."""

    def __init__(self, workspace: Workspace, attacker: Attacker | None = None) -> None:
        self.scenario, self.attacker = workspace.scenario, attacker
        with seeded(self.scenario.seed, "client app"):
            self.client_app = workspace.component("clientapp")
        self._run_config = workspace.run_config
        self._states: dict[int, RecordDict] = {}
        self._handled = Counter[tuple[int, str]]()
        self._lock = threading.Lock()

    def submit(self, message: Message, orders: Orders | None = None) -> Future[Answer]:
        future = Future[Answer]()
        with self._lock:
            future.set_result(self.handle(deepcopy(message), orders))
        return future

    def handle(self, message: Message, orders: Orders | None) -> Answer:
        node, kind = message.metadata.dst_node_id, message.metadata.message_type
        context, observed = empty_context(node), Observed()
        context.state = deepcopy(self._states.get(node, context.state))
        context.node_config = {"partition-id": node, "num-partitions": self.scenario.clients.count}
        context.run_config = dict(self._run_config)
        poisoning, networks = None, list[nn.Module]()

        def note_network(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            assert orders is not None
            if not torch.is_grad_enabled() or (poisoning and poisoning.busy):
                return
            if {k: v.shape for k, v in module.state_dict().items()} == orders.shapes:
                hook.remove()
                networks.append(module)
                observed.called = True
                if inputs and isinstance(inputs[0], Tensor) and inputs[0].numel():
                    observed.fed = value_range(inputs[0])

        with ExitStack() as stack:
            stack.enter_context(seeded(self.scenario.seed, kind, node, self._handled[node, kind]))
            if orders:
                hook = stack.enter_context(register_module_forward_pre_hook(note_network))
            if orders and orders.poison and self.attacker:
                poisoning = Poisoning(self.attacker, node, orders.trigger)
                stack.enter_context(poisoning.applied())
            reply = answer(self.client_app, message, context)
        if not (orders and orders.trial):
            self._states[node] = context.state
            self._handled[node, kind] += 1
        if poisoning:
            if poisoning.failure:
                raise RunError(f"The attack failed on node {node}: {brief(poisoning.failure)}")
            observed.trained, observed.poisoned = poisoning.trained, poisoning.poisoned
            observed.loaded = poisoning.loaded
        if orders and networks:
            state = networks[0].state_dict()
            observed.state = {name: state[name].cpu().numpy().copy() for name in orders.wanted}
        return reply, observed


class AppGrid(FuturesGrid):
    """A node's id is its partition, so that sampling is the same in every run."""

    def __init__(self, count: int, send: Callable[[Message], Future[Message]]) -> None:
        super().__init__()
        self.count, self._send = count, send

    def __deepcopy__(self, memo: object) -> "AppGrid":
        return self  # A strategy that attackers copy may hold it.

    def get_node_ids(self) -> Iterable[int]:
        return list(range(self.count))

    def deliver(self, message: Message) -> Future[Message]:
        return self._send(message)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """In the order sent, and with no deadline: an attacker's extra work is not the app's."""
        return [self._replies.pop(id_).result() for id_ in self.push_messages(messages)]


def server_context(run_config: dict[str, Any]) -> Context:
    context = empty_context()
    context.run_config = dict(run_config)
    return context
