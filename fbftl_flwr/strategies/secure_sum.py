"""Noticing secure aggregation, under which every result holds the same sum of all replies.

Flower does not tell the strategy, and equal values prove nothing: honest replies can be equal.
"""

import traceback
from collections.abc import Sequence

from flwr.common import FitRes, Parameters
from flwr.server.client_proxy import ClientProxy

WORKFLOWS = "flwr.server.workflow.secure_aggregation."


def called_by_secure_aggregation() -> bool:
    """This holds even where a wrapper in between, such as Flower's clipping, copies each result."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith(WORKFLOWS) for module in modules)


def hold_one_sum(results: Sequence[tuple[ClientProxy, FitRes]], sent: Parameters) -> bool:
    """Separate clients send separate objects, unless they only echo the one that they were sent."""
    objects = {id(result.parameters) for _, result in results}
    return len(objects) == 1 < len(results) and results[0][1].parameters.tensors != sent.tensors
