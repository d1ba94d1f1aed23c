"""FedAvg with checked replies and a choice of aggregation rule."""

import logging
import time
from collections.abc import Collection, Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fbftl_flwr.aggregators.base import Aggregator, Server
from fbftl_flwr.aggregators.mean import Mean
from fbftl_flwr.runtime.errors import InputError, RunError
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.strategies.drop_in import DropIn, record_configuring, refuse_hidden_methods
from fbftl_flwr.strategies.message_replies import (
    MetricsFn,
    combine_metrics,
    merged_metrics,
    read_replies,
    sampled_nodes,
    usable_evaluations,
)
from fbftl_flwr.strategies.privacy import check_enclosing_wrappers
from fbftl_flwr.wire.buffers import find_buffers
from fbftl_flwr.wire.combine import Combiner
from fbftl_flwr.wire.protocol import ROUND
from fbftl_flwr.wire.records import from_record, to_record

log = logging.getLogger(__name__)


class RobustFedAvg(DropIn, FedAvg):
    """A drop-in for Flower's `FedAvg` that checks each reply and combines the good ones by a rule.

    One bad reply can neither crash nor poison it under `Median`, `Rfa`, and, with `attackers` of
    at least 1, `TrimmedMean`, `AroundMedian`, `Krum`, `MultiKrum` and `Bulyan`, provided that the
    other replies number at least two and are enough for the rule and for `min_replies`. `Clip`,
    `Flame` and `FLTrust` only bound the step's length. `Mean`, `Rlr` and `FoolsGold` do neither.

    Args:
        aggregator: The rule that combines updates; the plain mean by default.
        buffers: Names or positions of the arrays that are not trained, and so must not sway who
            is admitted. By default, names that end in `running_mean`, `running_var` or
            `num_batches_tracked`. Integer arrays are always buffers.
        count_cap: A claimed example count weighs at most this multiple of the round's median.
        min_replies: Fewer good replies raise `RunError`. By default, half of those sampled.
        seed: Makes sampling and noise repeatable; unpredictable by default.
        server: Public data and a way to run the model, for rules that ask for them.
        exclude_suspects: Leaves out the replies of `suspects` for as long as they are suspects.
        connect_timeout: Seconds to wait for enough nodes before raising `RunError`.
        positional, options: `FedAvg`'s own.
    """

    def __init__(
        self,
        aggregator: Aggregator | float | None = None,
        *positional: Any,
        buffers: Collection[str | int] | None = None,
        count_cap: float = 10.0,
        min_replies: int | None = None,
        seed: int | None = None,
        server: Server | None = None,
        exclude_suspects: bool = False,
        connect_timeout: float = 3600.0,
        **options: Any,
    ) -> None:
        if isinstance(aggregator, int | float):  # FedAvg's first option, with no rule before it.
            aggregator, positional = None, (aggregator, *positional)
        super().__init__(*positional, **options)
        self.combiner = Combiner(
            Mean() if aggregator is None else aggregator,
            buffers=buffers,
            count_cap=count_cap,
            min_replies=min_replies,
            seed=seed,
            server=server,
            exclude_suspects=exclude_suspects,
        )
        self.connect_timeout = connect_timeout

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        replaced = "configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate"
        refuse_hidden_methods(cls, RobustFedAvg, FedAvg, replaced)
        record_configuring(cls, "configure_train", "arrays")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        check_enclosing_wrappers(self, self.combiner)
        self._round_start, self._round_sent = arrays, []
        if self.fraction_train == 0.0:
            return []
        if arrays:
            find_buffers(arrays, self.combiner.buffers)  # Refuses a wrong list before any training.
        needed = self.combiner.fewest_replies
        connected = self._wait(grid, max(self.min_train_nodes, needed))
        size = max(int(len(connected) * self.fraction_train), self.min_train_nodes)
        if size < needed:
            raise InputError(
                f"{self.combiner.aggregator} needs {needed} replies a round, but only {size} "
                "nodes are sampled; raise fraction_train or min_train_nodes"
            )
        messages = self._invite(MessageType.TRAIN, server_round, arrays, config, connected, size)
        self._round_sent = messages
        return list(messages)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        check_enclosing_wrappers(self, self.combiner)
        replies, sent = list(replies), self._round_sent
        if not replies and not sent:
            return None, None
        parsed = read_replies(replies, sent, self.arrayrecord_key, self._count)
        contents = {
            each.metadata.src_node_id: each.content for each in replies if each.has_content()
        }
        start = from_record(self._round_start or ArrayRecord())
        model = self.combiner.combine(server_round, start, sampled_nodes(sent, parsed), parsed)
        counts = self.combiner.history[-1].counts
        accepted = [contents[int(node)] for node in counts]
        metrics = self._combine_metrics(accepted, list(counts.values()), self.train_metrics_aggr_fn)
        return to_record(model), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.fraction_evaluate == 0.0:
            return []
        connected = self._wait(grid, self.min_evaluate_nodes)
        size = max(int(len(connected) * self.fraction_evaluate), self.min_evaluate_nodes)
        return self._invite(MessageType.EVALUATE, server_round, arrays, config, connected, size)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        usable, counts = usable_evaluations(server_round, replies, self._count, self.combiner)
        contents = [message.content for message in usable]
        return self._combine_metrics(contents, counts, self.evaluate_metrics_aggr_fn)

    def _wait(self, grid: Grid, needed: int) -> list[int]:
        needed = max(needed, self.min_available_nodes)
        deadline = time.monotonic() + self.connect_timeout
        notice = time.monotonic() + 5  # A simulation's nodes are only a moment away.
        while len(connected := sorted(grid.get_node_ids())) < needed:
            status = f"{len(connected)} of the {needed} nodes needed are connected"
            if time.monotonic() >= deadline:
                raise RunError(f"{status} after {self.connect_timeout:g} s")
            if time.monotonic() >= notice:
                log.warning("Waiting: %s", status)
                notice += 60
            time.sleep(min(1.0, self.connect_timeout))
        return connected

    def _invite(
        self,
        kind: str,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        connected: list[int],
        size: int,
    ) -> list[Message]:
        rng = derive_rng(self.combiner.seed, "sampling", kind, server_round)
        chosen = sorted(rng.choice(len(connected), min(size, len(connected)), replace=False))
        config[ROUND] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return list(self._construct_messages(content, [connected[i] for i in chosen], kind))

    def _count(self, content: RecordDict) -> object:
        return merged_metrics(content).get(self.weighted_by_key)

    def _combine_metrics(
        self, contents: list[RecordDict], counts: list[float], function: MetricsFn
    ) -> MetricRecord | None:
        key, robust = self.weighted_by_key, self.combiner.robust
        return combine_metrics(contents, counts, function, key, robust=robust)
