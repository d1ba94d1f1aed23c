"""FedAvg with checked replies and a choice of aggregation rule."""

import logging
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fbftl_flwr.aggregators.averages import Mean
from fbftl_flwr.aggregators.base import Aggregator, minimum_updates
from fbftl_flwr.errors import InputError, RunError, brief
from fbftl_flwr.hashing import Arrays
from fbftl_flwr.seeding import derive_rng
from fbftl_flwr.wire.checks import BadReplyError, check_count
from fbftl_flwr.wire.combine import Combiner, Reply, RoundRecord
from fbftl_flwr.wire.metrics import average_metrics, call_guarded
from fbftl_flwr.wire.protocol import ROUND
from fbftl_flwr.wire.records import from_record, to_record

log = logging.getLogger(__name__)

MetricsFn = Callable[[list[RecordDict], str], MetricRecord]


class RobustFedAvg(FedAvg):
    """A drop-in for Flower's `FedAvg` that one bad reply can neither crash nor poison.

    Args:
        aggregator: The rule that combines updates; the plain mean by default.
        buffers: Names or positions of the arrays that are not trained, and so must not sway who
            is admitted. By default, names that end in `running_mean` or `running_var`. Integer
            arrays are always buffers.
        count_cap: A claimed example count weighs at most this multiple of the round's median.
        min_replies: Fewer good replies raise `RunError`. By default, half of those sampled.
        seed: Makes sampling and noise repeatable; unpredictable by default.
        connect_timeout: Seconds to wait for enough nodes before raising `RunError`.
        options: `FedAvg`'s own.
    """

    def __init__(
        self,
        aggregator: Aggregator | None = None,
        *,
        buffers: Collection[str | int] | None = None,
        count_cap: float = 10.0,
        min_replies: int | None = None,
        seed: int | None = None,
        connect_timeout: float = 3600.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.combiner = Combiner(
            Mean() if aggregator is None else aggregator,
            buffers=buffers,
            count_cap=count_cap,
            min_replies=min_replies,
            seed=seed,
        )
        self.connect_timeout = connect_timeout
        self._own_train_metrics: MetricsFn | None = options.get("train_metrics_aggr_fn")
        self._own_evaluate_metrics: MetricsFn | None = options.get("evaluate_metrics_aggr_fn")
        self._model: Arrays = {}
        self._sent: list[Message] = []

    @property
    def history(self) -> list[RoundRecord]:
        """One record a round: each client's share, or why it was left out."""
        return self.combiner.history

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.fraction_train == 0.0:
            return []
        self._model = from_record(arrays)
        self.combiner.layout(self._model)  # Refuses a wrong list of buffers before any training.
        needed = max(minimum_updates(self.combiner.aggregator), self.combiner.min_replies or 1)
        connected = self._wait(grid, max(self.min_train_nodes, needed))
        size = max(int(len(connected) * self.fraction_train), self.min_train_nodes)
        if size < needed:
            raise InputError(
                f"{self.combiner.aggregator} needs {needed} replies a round, but only {size} "
                "nodes are sampled; raise fraction_train or min_train_nodes"
            )
        self._sent = self._invite(MessageType.TRAIN, server_round, arrays, config, connected, size)
        return list(self._sent)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self.fraction_train == 0.0:
            return None, None
        if not self._model:
            raise RunError("configure_train must be called before aggregate_train")
        # The SuperLink answers for a dead node under its own id, so go by the message answered.
        asked = {sent.metadata.message_id: sent.metadata.dst_node_id for sent in self._sent}
        contents, parsed = {}, []
        for message in replies:
            sender, answered = message.metadata.src_node_id, message.metadata.reply_to_message_id
            if message.has_error():
                sender = asked.get(answered, sender) if answered else sender
                parsed.append(Reply(sender, error=brief(message.error.reason or "error")))
            else:
                contents[sender] = message.content
                arrays = self._encoded_arrays(message.content)
                parsed.append(Reply(sender, arrays, self._count(message.content)))
        sampled = [sent.metadata.dst_node_id for sent in self._sent]
        model = self.combiner.combine(server_round, self._model, sampled, parsed)
        record = self.history[-1]
        admitted = {int(node): n for node, n in record.counts.items() if record.shares[node] > 0}
        metrics = self._metrics(
            [contents[node] for node in admitted], list(admitted.values()), self._own_train_metrics
        )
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
        contents, counts = [], []
        for message in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
            try:
                if message.has_error():
                    raise BadReplyError(brief(message.error.reason or "error"))
                if count := check_count(self._count(message.content)):
                    contents.append(message.content)
                    counts.append(count)
            except BadReplyError as error:
                sender = message.metadata.src_node_id
                log.warning("Round %d: left out %d's evaluation: %s", server_round, sender, error)
        capped = self.combiner.capped(counts).tolist() if counts else []
        return self._metrics(contents, capped, self._own_evaluate_metrics)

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
        return [Message(content, connected[index], kind) for index in chosen]

    def _encoded_arrays(self, content: RecordDict) -> dict[str, bytes] | None:
        records = dict(content.array_records)
        record = records.popitem()[1] if len(records) == 1 else records.get(self.arrayrecord_key)
        return None if record is None else {name: array.data for name, array in record.items()}

    def _count(self, content: RecordDict) -> object:
        return _merged_metrics(content).get(self.weighted_by_key)

    def _metrics(
        self, contents: list[RecordDict], counts: list[float], own: MetricsFn | None
    ) -> MetricRecord | None:
        if not contents:
            return None
        reports = [_merged_metrics(content) for content in contents]
        if own is None:
            averages: dict[str, Any] = average_metrics(reports, counts)
            averages.pop(self.weighted_by_key, None)
            return MetricRecord(averages)
        for content, count in zip(contents, counts, strict=True):
            for record in content.metric_records.values():
                with suppress(KeyError):
                    record[self.weighted_by_key] = min(record[self.weighted_by_key], count)
        return call_guarded(own, contents, self.weighted_by_key)


def _merged_metrics(content: RecordDict) -> dict[str, object]:
    return {
        name: value for record in content.metric_records.values() for name, value in record.items()
    }
