"""Server-side training before the first round."""

from collections.abc import Callable
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fbftl_flwr.strategies.wrapper import StrategyWrapper


class Pretraining(StrategyWrapper):
    """Starts `inner` from `pretrain(initial_arrays)`.

    `fbftl_flwr.training.pretrain.pretrain` trains a `TransferModel` on FB-FTL's schedule.
    """

    def __init__(self, inner: Strategy, pretrain: Callable[[ArrayRecord], ArrayRecord]) -> None:
        super().__init__(inner)
        self.pretrain = pretrain

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **options: Any) -> Result:
        return self.inner.start(grid, self.pretrain(initial_arrays), *args, **options)
