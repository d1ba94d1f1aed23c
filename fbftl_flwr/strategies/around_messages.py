"""`Robust` around a strategy of Flower's message API."""

from collections import Counter
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, QFedAvg, Result, Strategy

from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.strategies import message_replies as reading
from fbftl_flwr.strategies.around import Robust
from fbftl_flwr.strategies.frozen import FrozenBackbone
from fbftl_flwr.strategies.nesting import with_attributes
from fbftl_flwr.strategies.pretraining import Pretraining
from fbftl_flwr.wire.checks import FLOAT32_MAX, check_count
from fbftl_flwr.wire.combine import Reply
from fbftl_flwr.wire.protocol import ARRAYS, COUNT
from fbftl_flwr.wire.records import from_record, to_record
from fbftl_flwr.wire.uniform import common_names, uniform_metrics

STEPS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")


class RobustOnMessages(Robust, Strategy):
    api = Strategy
    inner: Strategy
    _own_steps: Any = None  # The strategy's methods, while ours stand in their place.
    _rounds_configured = 0

    @property
    def _steps(self) -> Strategy:
        return self._own_steps or self.inner

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **options: Any) -> Result:
        """Run the strategy's own `start`, which may save or log, with each step coming to us."""
        strategy, before = self.inner, self._rounds_configured
        while isinstance(strategy, Pretraining):  # Its `start` only hands over.
            initial_arrays = strategy.run(initial_arrays)
            strategy = strategy.inner
        own = SimpleNamespace(**{name: getattr(strategy, name) for name in STEPS})
        with (
            with_attributes(self, {"_own_steps": own}),
            with_attributes(strategy, {name: getattr(self, name) for name in STEPS}),
        ):
            result = strategy.start(grid, initial_arrays, *args, **options)
        if self._rounds_configured == before and getattr(result, "arrays", None):
            raise InputError(
                f"{type(strategy).__name__}.start trained without its own configure_train, so no "
                "reply was checked; put Robust around the strategy that it starts"
            )
        return result

    def summary(self) -> None:
        self.inner.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._check_setup(self._travelling(arrays))
        self._rounds_configured += 1
        self._round_sent = list(self._steps.configure_train(server_round, arrays, config, grid))
        self._round_start = self._travelling(arrays)  # Only now, as `Pretraining` overwrites them.
        self._check_sample()
        return list(self._round_sent)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = self._settled(replies)
        if not replies and not self._round_sent:
            return self._steps.aggregate_train(server_round, [])
        parsed = self._read(replies)
        sampled = reading.sampled_nodes(self._round_sent, parsed)
        start = from_record(self._round_start or ArrayRecord())
        hardened = self._harden(server_round, start, sampled, parsed, to_record)
        if not hardened:
            self._check_result(None)
            return None, None
        by_node = {each.metadata.src_node_id: each for each in replies if each.has_content()}
        good = [by_node[int(node)] for node in hardened]
        checked, name = self._uniform(good, self._counts()), _arrays_name(good)
        for message, record in zip(checked, hardened.values(), strict=True):
            message.content[name] = ArrayRecord(dict(record))  # Some strategies empty it.
        errors = self._failures_to_pass_on([each for each in replies if each.has_error()])
        with self._noise_for(len(checked)), self._guarded("train_metrics_aggr_fn", self._metrics):
            arrays, metrics = self._steps.aggregate_train(server_round, checked + errors)
        self._check_result(None if arrays is None else from_record(arrays))
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._steps.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        replies = self._settled(replies)
        good, counts = reading.usable_evaluations(server_round, replies, self._count, self.combiner)
        if replies and not good:
            return None
        checked = self._uniform(good, counts)
        for message, sent in zip(checked, good, strict=True):
            for name in sent.content.array_records.keys() - message.content.keys():
                message.content[name] = sent.content[name]
        errors = [message for message in replies if message.has_error()]
        with self._guarded("evaluate_metrics_aggr_fn", self._metrics):
            return self._steps.aggregate_evaluate(server_round, checked + errors)

    def _count(self, content: RecordDict) -> object:
        """A strategy that is not built on `FedAvg` may do without counts."""
        key = self._setting("weighted_by_key", COUNT)
        return reading.merged_metrics(content).get(key, None if self._inside(FedAvg) else 1)

    def _read(self, replies: Sequence[Message]) -> list[Reply]:
        key = self._setting("arrayrecord_key", ARRAYS)
        several = [each.has_content() and len(each.content.array_records) > 1 for each in replies]
        if 2 * sum(several) > max(len(replies), len(self._round_sent)):
            raise InputError("Robust checks one ArrayRecord a reply, but the clients send several")
        parsed = reading.read_replies(replies, self._round_sent, key, self._count)
        for strategy in self._inside(QFedAvg):  # It raises each loss to a power, as a weight.
            for position, message in enumerate(replies):
                if message.has_content():
                    loss = reading.merged_metrics(message.content).get(strategy.train_loss_key)
                    if not (isinstance(loss, int | float) and 0 <= loss <= FLOAT32_MAX):
                        fault = f"no usable {strategy.train_loss_key}"
                        parsed[position] = replace(parsed[position], fault=fault)
        return parsed

    def _travelling(self, arrays: ArrayRecord) -> ArrayRecord:
        frozen = tuple(prefix for each in self._inside(FrozenBackbone) for prefix in each.frozen)
        return ArrayRecord({k: v for k, v in arrays.items() if not k.startswith(frozen)})

    def _settled(self, replies: Iterable[Message]) -> list[Message]:
        """A request for the frozen backbone is not a bad reply."""
        for frozen in self._inside(FrozenBackbone):
            replies = frozen.settle(replies)
        return list(replies)

    def _uniform(self, replies: Sequence[Message], counts: Sequence[float]) -> list[Message]:
        """Copies without arrays and with the same metrics, since `FedAvg` raises on any other."""
        records = [message.content.metric_records for message in replies]
        names = common_names(records)
        if single := self._inside(FedAvg) and sum(len(r) > 1 for r in records) <= len(records) / 2:
            votes = Counter(name for each in records for name in each)
            names = [name for name, _ in votes.most_common(1)]
        copies = [copy(message) for message in replies]
        for message in copies:
            message.content = RecordDict(dict(message.content.config_records))
        for name in names:
            reports = [
                reading.merged_metrics(message.content) if single else each.get(name, {})
                for message, each in zip(replies, records, strict=True)
            ]
            for message, metrics in zip(copies, uniform_metrics(reports), strict=True):
                message.content[name] = MetricRecord(metrics)
        key = self._setting("weighted_by_key", COUNT)
        for message, count in zip(copies, counts, strict=True):
            reading.set_count(message.content, key, count)
        return copies

    def _metrics(self, function: reading.MetricsFn, contents: list[RecordDict], key: str) -> object:
        counts = [check_count(self._count(content)) for content in contents]
        return reading.combine_metrics(contents, counts, function, key, robust=self.combiner.robust)


def _arrays_name(replies: Sequence[Message]) -> str:
    """What most clients call their record of arrays."""
    names = Counter(name for message in replies for name in message.content.array_records)
    return names.most_common(1)[0][0]
