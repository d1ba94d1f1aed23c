"""One run of the app, with or without attackers, and what happened in each of its rounds."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Message, MessageType

from fbftl_flwr.app_audit.app_round import AppRound
from fbftl_flwr.app_audit.array_names import ArrayNames
from fbftl_flwr.app_audit.hardening import hardened
from fbftl_flwr.app_audit.hostile_replies import (
    HostileReplies,
    Pending,
    adapted_trigger,
    try_on_copy,
)
from fbftl_flwr.app_audit.nodes import (
    Answer,
    AppGrid,
    Cluster,
    Observed,
    Orders,
    server_context,
)
from fbftl_flwr.app_audit.poisoning import Attacker
from fbftl_flwr.app_audit.randomness import seeded
from fbftl_flwr.app_audit.strategy_apis import (
    MINIMUM_NODES,
    MessageApi,
    StrategyApi,
    called_by_secure_aggregation,
)
from fbftl_flwr.app_audit.strategy_hook import hooking_strategies
from fbftl_flwr.app_audit.subject import Subject
from fbftl_flwr.app_audit.workspace import Workspace
from fbftl_flwr.disk.files import write_arrays
from fbftl_flwr.disk.hashing import Arrays, digest_arrays
from fbftl_flwr.engines.futures_grid import mapped
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.runtime.errors import InputError, RunError
from fbftl_flwr.strategies.nesting import strategies_in
from fbftl_flwr.wire.combine import RoundRecord

log = logging.getLogger(__name__)

MakeCluster = Callable[[Workspace, Attacker | None], AbstractContextManager[Cluster]]

UNREACHED = (
    "The attack cannot reach this app's training, so nothing was measured: {}. Draw its training "
    "batches from a DataLoader, as inputs and labels like those of app.test; or pass images "
    "through "
    "`images, labels = fbftl_flwr.app_audit.poisoning.training_data(images, labels)`, which does "
    "nothing outside an audit"
)


class Recording:
    """`twin` is the finished run with no attackers; without one, this is that run."""

    names: ArrayNames
    initial: Arrays

    def __init__(
        self,
        subject: Subject,
        workspace: Workspace,
        twin: "Recording | None" = None,
        attacker: Attacker | None = None,
    ) -> None:
        self.subject, self.workspace, self.twin, self.attacker = subject, workspace, twin, attacker
        self.scenario = subject.scenario
        self.title = "With attackers" if twin else "With no attackers"
        self.rounds: list[AppRound] = []
        self.strategy_name = ""
        self.local_part_of: int | None = None  # The client whose unsent arrays are scored.
        self.changed_between_rounds = False
        self._state = to_arrays(subject.model.network)
        self._open: AppRound | None = None
        self._sent: Arrays = {}
        self._strategy: Any = None
        self._in_charge: Any = None  # The same, with the scenario's rule around it.
        self._hostile: HostileReplies | None = None
        self._failure: BaseException | None = None  # Flower's old API would swallow it.

    def run(self, make_cluster: MakeCluster) -> "Recording":
        scenario, workspace = self.scenario, self.workspace
        workspace.renew()
        with (
            workspace.entered(self.title),
            make_cluster(workspace, self.attacker) as self._cluster,
            seeded(scenario.seed, "server"),
            hooking_strategies(self._configure, self._aggregate),
        ):
            server_app = workspace.component("serverapp")
            context = server_context(workspace.run_config)
            server_app(AppGrid(scenario.clients.count, self.deliver), context)
        if not self.rounds:
            raise InputError(
                "The app's strategy aggregated no round, so there is no model to measure. An app "
                "that averages in its own loop must do so in a subclass of Flower's Strategy"
            )
        return self

    def _attacking(self, number: int) -> list[int]:
        attacks = self.twin is not None and number in self.scenario.attack_rounds
        return list(range(self.scenario.attackers)) if attacks else []

    def _configure(self, strategy: Any, arguments: list[Any]) -> Any:
        self._started, number = time.perf_counter(), len(self.rounds) + 1
        self._require_nodes(strategy)
        api = StrategyApi.of(strategy)
        self._sent = api.decoded(arguments[1])
        if not self.rounds:
            self.names = ArrayNames.match(self._sent, self.subject.model.network)
            self.strategy_name = type(strategy).__name__
            self._hostile = HostileReplies(self.subject, self.names, self.attacker)
        sent = self.names.to_own(self._sent)
        if not self.rounds:
            self.initial = self._state | sent
        elif not all(np.allclose(sent[name], self._state[name], equal_nan=True) for name in sent):
            self.changed_between_rounds = True
        self._state = self._state | sent
        if strategy is not self._strategy:
            self._strategy, self._in_charge = strategy, hardened(strategy, self.subject, self.names)
        configure = getattr(self._in_charge, api.configure)
        instructions = list(configure(*arguments) or ())
        record = RoundRecord(number, sorted(map(api.receiver, instructions)))
        trigger = self.rounds[-1].trigger if self.rounds else None
        if self.attacker and set(record.sampled) & set(self._attacking(number)):
            with seeded(0):
                trigger = adapted_trigger(self.attacker, self._state, trigger, number)
        file = self.workspace.scratch / f"{self.title} {number}"
        self._open = AppRound(record, file, trigger)
        return instructions

    def _require_nodes(self, strategy: Any) -> None:
        for each in strategies_in(strategy):
            for name in MINIMUM_NODES:
                if (needed := getattr(each, name, 0)) > self.scenario.clients.count:
                    raise InputError(
                        f"clients.count: the app's strategy waits for {needed} nodes ({name})"
                    )

    def deliver(self, message: Message) -> Future[Message]:
        node, current, orders = message.metadata.dst_node_id, self._open, None
        if current and not message.metadata.message_type.startswith(MessageType.EVALUATE):
            honest = [n for n in current.record.sampled if int(n) >= self.scenario.attackers]
            wanted = self.names.unsent if node in honest[-1:] else []
            poison = node in self._attacking(current.record.round)
            orders = Orders(self.names.shapes, wanted, poison, current.trigger)

        def note(done: Future[Answer]) -> Message:
            self._failure = self._failure or done.exception()
            reply, observed = done.result()
            if current and orders and reply.has_error():
                current.record.failed[node] = str(reply.error.reason)
            # Secure aggregation sends a node several messages in a round, and it trains on one.
            elif current and orders and (observed != Observed() or node not in current.observed):
                current.observed[node] = observed
            return reply

        try:
            if current and orders and orders.poison and self._hostile and self._hostile.lacks_clean:
                trial = self._cluster.submit(message, replace(orders, poison=False, trial=True))
                current.clean += filter(None, [MessageApi().arrays(trial.result()[0])])
            return mapped(self._cluster.submit(message, orders), note)
        except Exception as error:
            self._failure = error
            raise

    def _aggregate(self, strategy: Any, arguments: list[Any]) -> Any:
        """The one place where all of a round's replies are in hand before the strategy has them."""
        if self._failure:
            raise self._failure
        if (current := self._open) is None:
            raise InputError("The app aggregates a round that its strategy has not configured")
        api, in_charge = StrategyApi.of(strategy), self._in_charge
        # The order of a sum changes its last bits.
        replies = {api.sender(reply): reply for reply in sorted(arguments[1], key=api.sender)}
        arrays = {n: own for n, r in replies.items() if (own := api.arrays(r)) is not None}
        counts = {node: api.count(replies[node]) for node in arrays}
        current.replies = {node: digest_arrays(own) for node, own in arrays.items()}
        current.summed = called_by_secure_aggregation()
        hostile = [node for node in self._attacking(current.record.round) if node in arrays]
        self._require_training(current, hostile)
        if self._hostile and hostile:
            pending = Pending(current, self._sent, self._state, arrays, hostile)
            knowledge = self.scenario.attack.knowledge
            with seeded(self.scenario.seed, "attackers", current.record.round):
                changed, current.crafted = self._hostile.rewrite(
                    pending, partial(try_on_copy, in_charge, arguments, replies, knowledge)
                )
            replies |= {node: api.rewritten(replies[node], own) for node, own in changed.items()}
        aggregate = getattr(in_charge, api.aggregate)
        outcome = aggregate(arguments[0], list(replies.values()), *arguments[2:])
        rulings = [] if in_charge is strategy else in_charge.history
        current.note_outcome(counts, rulings.pop() if rulings else None)
        self._close(current, api.decoded(outcome[0]) if outcome[0] else self._sent)
        return outcome

    def _require_training(self, current: AppRound, hostile: list[int]) -> None:
        if not self.rounds and not current.replies and current.record.failed:
            node, reason = min(current.record.failed.items())
            raise RunError(f"Every node failed in round 1; node {node} with {reason}")
        # A node may skip a round, as a straggler does, and send the model back as it came.
        trained = {current.replies[node] for node in hostile} - {digest_arrays(self._sent)}
        reached = any(o.trained for each in (*self.rounds, current) for o in each.observed.values())
        if self.attacker and trained and not reached:
            cause = "no backward pass followed a DataLoader's batch of labelled inputs"
            raise InputError(UNREACHED.format(cause))

    def _close(self, current: AppRound, aggregated: Arrays) -> None:
        self._state = self._state | self.names.to_own(aggregated)
        for node, observed in current.observed.items():
            if any(not np.array_equal(a, self._state[name]) for name, a in observed.state.items()):
                self._state, self.local_part_of = self._state | observed.state, node
            observed.state = {}
        write_arrays(current.file, self._state, durable=False)
        current.seconds = round(time.perf_counter() - self._started, 4)
        self.rounds.append(current)
        self._open, current.clean = None, []
        log.info("%s: round %d done", self.title, len(self.rounds))
