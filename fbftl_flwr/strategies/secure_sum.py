"""Noticing secure aggregation, under which every result holds the same sum of all replies.

Flower does not tell the strategy, and equal values prove nothing: honest replies can be equal.
"""

from collections.abc import Sequence

from flwr.common import FitRes, Parameters
from flwr.server.client_proxy import ClientProxy
from flwr.server.workflow import SecAggPlusWorkflow, SecAggWorkflow

from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.strategies.nesting import callers_in
from fbftl_flwr.wire.combine import Combiner

WORKFLOWS = (SecAggWorkflow.__module__, SecAggPlusWorkflow.__module__)


def check_workflow(combiner: Combiner) -> bool:
    """Whether secure aggregation is calling, even through a wrapper that copies each result."""
    if summed := bool(callers_in(WORKFLOWS)):
        _require_mean(combiner)
    return summed


def check_results(
    combiner: Combiner, results: Sequence[tuple[ClientProxy, FitRes]], sent: Parameters
) -> bool:
    """Whether they hold one sum. Separate clients send separate objects, unless they only echo
    the one that they were sent."""
    objects = {id(result.parameters) for _, result in results}
    if len(objects) == 1 < len(results) and results[0][1].parameters.tensors != sent.tensors:
        _require_mean(combiner)
        return True
    return check_workflow(combiner)


def _require_mean(combiner: Combiner) -> None:
    if combiner.exclude_suspects:
        raise InputError("exclude_suspects needs the replies that secure aggregation hides")
    if combiner.robust:
        raise InputError(
            f"{type(combiner.aggregator).__name__} needs each client's own reply, but secure "
            "aggregation shows only their sum; use Mean(), or turn secure aggregation off"
        )
