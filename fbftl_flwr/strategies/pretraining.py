"""Server-side training before the first round."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fbftl_flwr.strategies.nesting import strategies_in
from fbftl_flwr.strategies.wrapper import StrategyWrapper


class Pretraining(StrategyWrapper):
    """Starts `inner` from `pretrain(initial_arrays)`, also from inside another wrapper.

    `fbftl_flwr.training.pretrain.pretrain` trains a `TransferModel` on FB-FTL's schedule.
    """

    def __init__(self, inner: Strategy, pretrain: Callable[[ArrayRecord], ArrayRecord]) -> None:
        super().__init__(inner)
        self.pretrain = pretrain
        self._last_round = math.inf  # A round that is not later than this begins a new start.
        self._overwritten: tuple[ArrayRecord, dict[str, Array]] | None = None
        self._aggregated = False

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **options: Any) -> Result:
        return self.inner.start(grid, self.pretrain(initial_arrays), *args, **options)

    def run(self, arrays: ArrayRecord) -> ArrayRecord:
        """Pre-train for the start that is about to begin."""
        pretrained = self.pretrain(ArrayRecord(dict(arrays)))
        self._last_round, self._aggregated = -math.inf, False
        return pretrained

    def run_if_due(self, server_round: int, arrays: ArrayRecord) -> None:
        """For wrappers, which never call `start`. They hold `arrays` as the global model, and may
        clip replies against it, so it is overwritten until a round has produced a new one."""
        if server_round <= self._last_round:
            self._restore()
            pretrained = dict(self.run(arrays))
            self._overwritten = arrays, dict(arrays)
            _refill(arrays, pretrained)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.run_if_due(server_round, arrays)
        self._last_round = server_round
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        arrays, metrics = super().aggregate_train(server_round, replies)
        self._aggregated = arrays is not None
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._aggregated and self._overwritten and arrays is not self._overwritten[0]:
            self._restore()
        return super().configure_evaluate(server_round, arrays, config, grid)

    def _restore(self) -> None:
        if self._overwritten:
            _refill(*self._overwritten)
        self._overwritten = None


def _refill(record: ArrayRecord, arrays: dict[str, Array]) -> None:
    record.clear()
    record.update(arrays)


def pretrainings_in(strategy: Strategy) -> list[Pretraining]:
    """Outermost first, through any wrapper that keeps its strategy in an attribute."""
    return [each for each in strategies_in(strategy) if isinstance(each, Pretraining)]
