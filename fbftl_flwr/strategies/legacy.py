"""The same rules and checks for apps on `flwr.server.strategy` and `NumPyClient`."""

from collections.abc import Callable, Collection
from typing import Any

from flwr.common import EvaluateRes, FitIns, FitRes, Parameters, Scalar, ndarrays_to_parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from fbftl_flwr.aggregators.averages import Mean
from fbftl_flwr.aggregators.base import Aggregator
from fbftl_flwr.errors import brief
from fbftl_flwr.hashing import Arrays
from fbftl_flwr.wire.checks import FLOAT32_MAX, BadReplyError, check_count
from fbftl_flwr.wire.combine import Combiner, Reply, RoundRecord
from fbftl_flwr.wire.metrics import call_guarded
from fbftl_flwr.wire.records import view_npy

Metrics = dict[str, Scalar]


class LegacyRobustFedAvg(FedAvg):
    """A drop-in for `flwr.server.strategy.FedAvg`, with `RobustFedAvg`'s options.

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
        **options: Any,
    ) -> None:
        super().__init__(**options)
        rule = Mean() if aggregator is None else aggregator
        self.combiner = Combiner(
            rule, buffers=buffers, count_cap=count_cap, min_replies=min_replies, seed=seed
        )
        self._model: Arrays = {}
        self._sampled: list[str] = []

    @property
    def history(self) -> list[RoundRecord]:
        return self.combiner.history

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self._model = {name: view_npy(data) for name, data in _named(parameters).items()}
        instructions = super().configure_fit(server_round, parameters, client_manager)
        self._sampled = [client.cid for client, _ in instructions]
        return instructions

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, Metrics]:
        if failures and not self.accept_failures:
            return None, {}
        replies = [Reply(c.cid, _named(res.parameters), res.num_examples) for c, res in results]
        failed = [failure for failure in failures if isinstance(failure, tuple)]
        replies += [Reply(client.cid, error=brief(res.status.message)) for client, res in failed]
        model = self.combiner.combine(server_round, self._model, self._sampled, replies)
        record = self.history[-1]
        reports = [
            (round(record.counts[client.cid]), res.metrics)
            for client, res in results
            if record.shares.get(client.cid)
        ]
        metrics = _guarded(self.fit_metrics_aggregation_fn, reports)
        return ndarrays_to_parameters(list(model.values())), metrics

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Metrics]:
        usable = [res for _, res in results if _usable(res)]
        if not usable or (failures and not self.accept_failures):
            return None, {}
        counts = self.combiner.capped([check_count(res.num_examples) for res in usable])
        loss = float(counts @ [res.loss for res in usable] / counts.sum())
        reports = [(round(n), res.metrics) for n, res in zip(counts, usable, strict=True)]
        return loss, _guarded(self.evaluate_metrics_aggregation_fn, reports)


def _named(parameters: Parameters) -> dict[str, bytes]:
    return {str(position): data for position, data in enumerate(parameters.tensors)}


def _usable(result: EvaluateRes) -> bool:
    try:
        return check_count(result.num_examples) > 0 and abs(result.loss) <= FLOAT32_MAX
    except BadReplyError:
        return False


def _guarded(
    function: Callable[[list[tuple[int, Metrics]]], Metrics] | None,
    reports: list[tuple[int, Metrics]],
) -> Metrics:
    return (call_guarded(function, reports) if function and reports else None) or {}
