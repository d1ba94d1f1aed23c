"""`Robust` around a strategy of `flwr.server.strategy`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flwr.common import EvaluateIns, FitIns, Parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from fbftl_flwr.strategies import legacy_replies as reading
from fbftl_flwr.strategies import secure_sum
from fbftl_flwr.strategies.around import Robust
from fbftl_flwr.strategies.legacy_replies import Metrics
from fbftl_flwr.wire.uniform import uniform_metrics

Results = list[tuple[ClientProxy, Any]]


class RobustOnLegacy(Robust, Strategy):
    api = Strategy
    inner: Strategy

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return self.inner.initialize_parameters(client_manager)

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        return self.inner.evaluate(server_round, parameters)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self._check_setup(reading.named(parameters))
        secure_sum.check_workflow(self.combiner)
        self._round_start = _copied(parameters)
        sent = self.inner.configure_fit(server_round, parameters, client_manager)
        self._round_sent = list(sent or ())
        self._check_sample()
        return list(self._round_sent)

    def aggregate_fit(
        self, server_round: int, results: Results, failures: list[Any]
    ) -> tuple[Parameters | None, Metrics]:
        strict = not self._setting("accept_failures", True)
        if (failures and strict) or not (results or self._round_sent):
            reading.log_failures(server_round, failures)
            return None, {}
        start = self._round_start or Parameters([], "")
        summed = secure_sum.check_results(self.combiner, results, start)
        sampled, replies = reading.read_results(results, failures, self._round_sent)
        hardened = self._harden(
            server_round, reading.decoded(start), sampled, replies, reading.encoded, summed=summed
        )
        if not hardened:
            self._check_result(None)
            return None, {}
        by_client = {client.cid: (client, result) for client, result in results}
        checked = _uniform([by_client[str(cid)] for cid in hardened], self._counts())
        for client, result in checked:
            result.parameters = _copied(hardened[client.cid])
        failures = self._failures_to_pass_on(failures)
        with (
            self._noise_for(len(checked)),
            self._guarded("fit_metrics_aggregation_fn", reading.guarded),
        ):
            parameters, metrics = self.inner.aggregate_fit(server_round, checked, failures)
        self._check_result(None if parameters is None else reading.decoded(parameters))
        return parameters, metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        return self.inner.configure_evaluate(server_round, parameters, client_manager)

    def aggregate_evaluate(
        self, server_round: int, results: Results, failures: list[Any]
    ) -> tuple[float | None, Metrics]:
        reading.log_failures(server_round, failures)
        good, counts = reading.usable_evaluations(results, self.combiner)
        if results and not good:
            return None, {}
        checked = _uniform(good, counts)
        with self._guarded("evaluate_metrics_aggregation_fn", reading.guarded):
            loss, metrics = self.inner.aggregate_evaluate(server_round, checked, failures)
        if good and loss is not None and self.combiner.robust:
            loss = reading.average_loss(good, counts, robust=True)
        return loss, metrics


def _copied(parameters: Parameters) -> Parameters:
    return Parameters(list(parameters.tensors), parameters.tensor_type)


def _uniform(results: Results, counts: Sequence[float]) -> Results:
    """Copies with capped counts, in which no common metric is missing or malformed."""
    common = uniform_metrics([result.metrics for _, result in results])
    copies = []
    for (client, result), count, metrics in zip(results, counts, common, strict=True):
        capped, own = reading.report(result, count)
        copies.append((client, replace(result, num_examples=capped, metrics={**own, **metrics})))
    return copies
