"""The same rules and checks for apps on `flwr.server.strategy` and `NumPyClient`."""

from collections.abc import Collection
from typing import Any

from flwr.common import EvaluateRes, FitIns, FitRes, Parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from fbftl_flwr.aggregators.base import Aggregator, Server
from fbftl_flwr.aggregators.mean import Mean
from fbftl_flwr.strategies import legacy_replies as reading
from fbftl_flwr.strategies import secure_sum
from fbftl_flwr.strategies.drop_in import DropIn, record_configuring, refuse_hidden_methods
from fbftl_flwr.strategies.legacy_replies import Metrics
from fbftl_flwr.strategies.privacy import check_enclosing_wrappers
from fbftl_flwr.wire.combine import Combiner


class LegacyRobustFedAvg(DropIn, FedAvg):
    """A drop-in for `flwr.server.strategy.FedAvg`, with `RobustFedAvg`'s options and limits.

    Arrays have no names here, so list BatchNorm's running statistics in `buffers` by position.
    """

    def __init__(
        self,
        aggregator: Aggregator | None = None,
        *,
        buffers: Collection[int] | None = None,
        count_cap: float = 10.0,
        min_replies: int | None = None,
        seed: int | None = None,
        server: Server | None = None,
        exclude_suspects: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        rule = Mean() if aggregator is None else aggregator
        self.combiner = Combiner(
            rule,
            buffers=buffers,
            count_cap=count_cap,
            min_replies=min_replies,
            seed=seed,
            server=server,
            exclude_suspects=exclude_suspects,
        )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        replaced = "aggregate_fit", "aggregate_evaluate"
        refuse_hidden_methods(cls, LegacyRobustFedAvg, FedAvg, replaced)
        record_configuring(cls, "configure_fit", "parameters")

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        secure_sum.check_workflow(self.combiner)  # Before any training.
        check_enclosing_wrappers(self, self.combiner)
        self._round_start = parameters
        self._round_sent = super().configure_fit(server_round, parameters, client_manager)
        return list(self._round_sent)

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, Metrics]:
        if failures and not self.accept_failures:
            reading.log_failures(server_round, failures)
            return None, {}
        if not results and not self._round_sent:
            return None, {}
        start = self._round_start or Parameters([], "")
        summed = secure_sum.check_results(self.combiner, results, start)
        check_enclosing_wrappers(self, self.combiner)
        sampled, replies = reading.read_results(results, failures, self._round_sent)
        model = reading.decoded(start)
        screened = self.combiner.screen(server_round, model, sampled, replies, summed=summed)
        model = self.combiner.run_rule(*screened)
        counts = self.combiner.history[-1].counts
        reports = [reading.report(res, counts[c.cid]) for c, res in results if c.cid in counts]
        metrics = reading.guarded(self.fit_metrics_aggregation_fn, reports)
        return reading.encoded(model), metrics

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Metrics]:
        reading.log_failures(server_round, failures)
        usable, counts = reading.usable_evaluations(results, self.combiner)
        if not usable or (failures and not self.accept_failures):
            return None, {}
        loss = reading.average_loss(usable, counts, robust=self.combiner.robust)
        reports = [
            reading.report(res, count) for (_, res), count in zip(usable, counts, strict=True)
        ]
        return loss, reading.guarded(self.evaluate_metrics_aggregation_fn, reports)
