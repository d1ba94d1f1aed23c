"""The same rules and checks for apps on `flwr.server.strategy` and `NumPyClient`."""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

from flwr.common import EvaluateRes, FitIns, FitRes, Parameters, Scalar, ndarrays_to_parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from fbftl_flwr.aggregators.base import Aggregator, Server
from fbftl_flwr.aggregators.mean import Mean
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.strategies.drop_in import DropIn, record_configuring, refuse_hidden_methods
from fbftl_flwr.strategies.secure_sum import called_by_secure_aggregation, hold_one_sum
from fbftl_flwr.wire.checks import FLOAT32_MAX, BadReplyError, check_count
from fbftl_flwr.wire.combine import Combiner, Reply
from fbftl_flwr.wire.failures import describe_failure
from fbftl_flwr.wire.metrics import average_metrics, call_guarded
from fbftl_flwr.wire.records import view_npy

log = logging.getLogger(__name__)

Metrics = dict[str, Scalar]
Failure = tuple[ClientProxy, FitRes | EvaluateRes] | BaseException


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
        )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        replaced = "aggregate_fit", "aggregate_evaluate"
        refuse_hidden_methods(cls, LegacyRobustFedAvg, FedAvg, replaced)
        record_configuring(cls, "configure_fit", "parameters")

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        if called_by_secure_aggregation():
            self._require_mean()  # Before any training.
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
            _log_failures(server_round, failures)
            return None, {}
        if not results and not self._round_sent:
            return None, {}
        start = self._round_start or Parameters([], "")
        if summed := called_by_secure_aggregation() or hold_one_sum(results, start):
            self._require_mean()
        replies = [Reply(c.cid, _named(res.parameters), res.num_examples) for c, res in results]
        sampled = [client.cid for client, _ in self._round_sent or results]
        replies += _failed_replies(failures, set(sampled) - {c.cid for c, _ in results})
        model = {name: view_npy(data) for name, data in _named(start).items()}
        # A sum is already weighted by the claimed counts, so a cap would only falsify the shares.
        model = self.combiner.combine(server_round, model, sampled, replies, cap_counts=not summed)
        counts = self.combiner.history[-1].counts
        reports = [_report(res, counts[c.cid]) for c, res in results if c.cid in counts]
        metrics = _guarded(self.fit_metrics_aggregation_fn, reports)
        return ndarrays_to_parameters(list(model.values())), metrics

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Metrics]:
        _log_failures(server_round, failures)
        usable = [res for _, res in results if _usable(res)]
        if not usable or (failures and not self.accept_failures):
            return None, {}
        counts = self.combiner.capped([check_count(res.num_examples) for res in usable]).tolist()
        losses = [{"loss": float(res.loss)} for res in usable]
        loss = average_metrics(losses, counts, robust=self.combiner.robust)["loss"]
        reports = [_report(res, count) for res, count in zip(usable, counts, strict=True)]
        return loss, _guarded(self.evaluate_metrics_aggregation_fn, reports)

    def _require_mean(self) -> None:
        if self.combiner.robust:
            raise InputError(
                f"{type(self.aggregator).__name__} needs each client's own reply, but secure "
                "aggregation shows only their sum; use Mean(), or turn secure aggregation off"
            )


def _failed_replies(failures: Sequence[Failure], silent: set[str]) -> list[Reply]:
    """Flower passes an exception on without its client, which must be one of the silent ones."""
    named = [failure for failure in failures if isinstance(failure, tuple)]
    replies = [Reply(c.cid, error=describe_failure(res.status.message)) for c, res in named]
    silent = silent - {client.cid for client, _ in named}
    raised = [describe_failure(each) for each in failures if isinstance(each, BaseException)]
    if not raised:
        return replies
    causes = sorted(set(raised)) + ["no reply"] * (len(raised) < len(silent))
    cause = " or ".join(causes[:3] + ["another error"] * (len(causes) > 3))
    return replies + [Reply(cid, error=cause) for cid in silent]


def _log_failures(server_round: int, failures: Sequence[Failure]) -> None:
    for failure in failures:
        cause = failure[1].status.message if isinstance(failure, tuple) else failure
        log.warning("Round %d: a client failed: %s", server_round, describe_failure(cause))


def _report(result: FitRes | EvaluateRes, capped: float) -> tuple[int, Metrics]:
    count = result.num_examples
    return (count if count <= capped else round(capped)), result.metrics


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
