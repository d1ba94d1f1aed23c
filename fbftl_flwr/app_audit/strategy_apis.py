"""One training round in the types of either of Flower's APIs, seen as nodes and arrays."""

from abc import ABC, abstractmethod
from copy import deepcopy
from typing import Any

from flwr.common import ndarrays_to_parameters
from flwr.serverapp.strategy import Strategy

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.strategies import legacy_replies
from fbftl_flwr.strategies.message_replies import merged_metrics
from fbftl_flwr.strategies.nesting import callers_in
from fbftl_flwr.strategies.secure_sum import WORKFLOWS
from fbftl_flwr.wire.records import from_record, to_record

# Flower's strategies wait for ever if there are fewer nodes than one of these.
MINIMUM_NODES = (
    *("min_available_nodes", "min_train_nodes", "min_evaluate_nodes"),
    *("min_available_clients", "min_fit_clients", "min_evaluate_clients"),
)


def called_by_secure_aggregation() -> bool:
    return bool(callers_in(WORKFLOWS))


class StrategyApi(ABC):
    """A reply is a `Message`, or a client with its `FitRes`."""

    configure: str  # The names of the strategy's methods.
    aggregate: str

    @staticmethod
    def of(strategy: object) -> "StrategyApi":
        return MessageApi() if isinstance(strategy, Strategy) else LegacyApi()

    @abstractmethod
    def decoded(self, model: Any) -> Arrays: ...

    @abstractmethod
    def receiver(self, instruction: Any) -> int: ...

    @abstractmethod
    def sender(self, reply: Any) -> int: ...

    @abstractmethod
    def arrays(self, reply: Any) -> Arrays | None:
        """None for an error."""

    @abstractmethod
    def count(self, reply: Any) -> float: ...

    @abstractmethod
    def rewritten(self, reply: Any, arrays: Arrays | None) -> Any:
        """A copy, with other arrays if any are given."""


class MessageApi(StrategyApi):
    configure, aggregate = "configure_train", "aggregate_train"

    def decoded(self, model: Any) -> Arrays:
        return from_record(model)

    def receiver(self, instruction: Any) -> int:
        return int(instruction.metadata.dst_node_id)

    def sender(self, reply: Any) -> int:
        return int(reply.metadata.src_node_id)

    def arrays(self, reply: Any) -> Arrays | None:
        if reply.has_error():
            return None
        return from_record(reply.content[name]) if (name := self._record(reply)) else {}

    def count(self, reply: Any) -> float:
        count = merged_metrics(reply.content).get("num-examples")
        return float(count) if isinstance(count, int | float) else 1.0

    def rewritten(self, reply: Any, arrays: Arrays | None) -> Any:
        reply = deepcopy(reply)
        if arrays is not None:
            reply.content[self._record(reply)] = to_record(arrays)
        return reply

    def _record(self, reply: Any) -> str:
        names = list(reply.content.array_records)
        return "arrays" if "arrays" in names else next(iter(names), "")


class LegacyApi(StrategyApi):
    configure, aggregate = "configure_fit", "aggregate_fit"

    def decoded(self, model: Any) -> Arrays:
        return legacy_replies.decoded(model)

    def receiver(self, instruction: Any) -> int:
        return int(instruction[0].node_id)

    def sender(self, reply: Any) -> int:
        return int(reply[0].node_id)

    def arrays(self, reply: Any) -> Arrays | None:
        return self.decoded(reply[1].parameters)

    def count(self, reply: Any) -> float:
        return float(reply[1].num_examples)

    def rewritten(self, reply: Any, arrays: Arrays | None) -> Any:
        result = deepcopy(reply[1])
        if arrays is not None:
            result.parameters = ndarrays_to_parameters(list(arrays.values()))
        return reply[0], result
