"""Reading results and their metrics on `flwr.server.strategy`."""

import logging
from collections.abc import Callable, Sequence

from flwr.common import EvaluateRes, FitIns, FitRes, Parameters, Scalar, ndarrays_to_parameters
from flwr.server.client_proxy import ClientProxy

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.wire.checks import FLOAT32_MAX, BadReplyError, check_count
from fbftl_flwr.wire.combine import Combiner, Reply
from fbftl_flwr.wire.failures import describe_failure
from fbftl_flwr.wire.metrics import average_metrics, call_guarded
from fbftl_flwr.wire.records import view_npy

log = logging.getLogger(__name__)

Metrics = dict[str, Scalar]
MetricsFn = Callable[[list[tuple[int, Metrics]]], Metrics]
Failure = tuple[ClientProxy, FitRes | EvaluateRes] | BaseException
Evaluations = list[tuple[ClientProxy, EvaluateRes]]


def read_results(
    results: Sequence[tuple[ClientProxy, FitRes]],
    failures: Sequence[Failure],
    sent: Sequence[tuple[ClientProxy, FitIns]],
) -> tuple[list[str], list[Reply]]:
    """The clients that were sampled, and what came from them."""
    replies = [Reply(c.cid, named(res.parameters), res.num_examples) for c, res in results]
    sampled = [client.cid for client, _ in sent or results]
    return sampled, replies + _failed_replies(failures, set(sampled) - {c.cid for c, _ in results})


def usable_evaluations(results: Evaluations, combiner: Combiner) -> tuple[Evaluations, list[float]]:
    """The results, and their capped counts."""
    usable = [(client, result) for client, result in results if _usable(result)]
    counts = [check_count(result.num_examples) for _, result in usable]
    return usable, combiner.capped(counts).tolist() if counts else []


def average_loss(results: Evaluations, counts: Sequence[float], *, robust: bool) -> float:
    losses = [{"loss": float(result.loss)} for _, result in results]
    return float(average_metrics(losses, counts, robust=robust)["loss"])


def decoded(parameters: Parameters) -> Arrays:
    return {name: view_npy(data) for name, data in named(parameters).items()}


def encoded(arrays: Arrays) -> Parameters:
    return ndarrays_to_parameters(list(arrays.values()))


def _failed_replies(failures: Sequence[Failure], silent: set[str]) -> list[Reply]:
    """Flower passes an exception on without its client, which must be one of the silent ones."""
    known = [failure for failure in failures if isinstance(failure, tuple)]
    replies = [Reply(c.cid, error=describe_failure(res.status.message)) for c, res in known]
    silent = silent - {client.cid for client, _ in known}
    raised = [describe_failure(each) for each in failures if isinstance(each, BaseException)]
    if not raised:
        return replies
    causes = sorted(set(raised)) + ["no reply"] * (len(raised) < len(silent))
    cause = " or ".join(causes[:3] + ["another error"] * (len(causes) > 3))
    return replies + [Reply(cid, error=cause) for cid in silent]


def log_failures(server_round: int, failures: Sequence[Failure]) -> None:
    for failure in failures:
        cause = failure[1].status.message if isinstance(failure, tuple) else failure
        log.warning("Round %d: a client failed: %s", server_round, describe_failure(cause))


def report(result: FitRes | EvaluateRes, capped: float) -> tuple[int, Metrics]:
    count = result.num_examples
    return (count if count <= capped else round(capped)), result.metrics


def named(parameters: Parameters) -> dict[str, bytes]:
    return {str(position): data for position, data in enumerate(parameters.tensors)}


def _usable(result: EvaluateRes) -> bool:
    try:
        return check_count(result.num_examples) > 0 and abs(result.loss) <= FLOAT32_MAX
    except BadReplyError:
        return False


def guarded(function: MetricsFn | None, reports: list[tuple[int, Metrics]]) -> Metrics:
    return (call_guarded(function, reports) if function and reports else None) or {}
