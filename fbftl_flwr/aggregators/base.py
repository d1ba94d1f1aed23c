"""What an aggregation rule takes and returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.matrix import Differences, Floats
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.methods.description import Method, setting
from fbftl_flwr.runtime.errors import InputError

Sender = int | str


@dataclass(frozen=True)
class Layout:
    """Where each trainable array lies in a flat vector."""

    shapes: Mapping[str, tuple[int, ...]]

    @property
    def spans(self) -> dict[str, slice]:
        spans, start = {}, 0
        for name, shape in self.shapes.items():
            spans[name] = slice(start, start := start + math.prod(shape))
        return spans

    def flatten(self, arrays: Mapping[str, NDArray[Any]]) -> Floats:
        return np.concatenate([np.ravel(arrays[name]) for name in self.shapes])


class Server(Protocol):
    """The server's public data and model.

    An audit passes a `training.server_context`, and an app a `training.module_server`.
    """

    @property
    def public(self) -> Any: ...

    def logits(self, arrays: Arrays, inputs: Any = None) -> Floats: ...

    def hidden(self, arrays: Arrays, inputs: Any = None) -> Floats:
        """What the model's last layer is fed."""

    def of_one_class(self, count: int) -> Any:
        """Up to so many public inputs, all with one label."""

    def noise(self, count: int) -> Any:
        """Random inputs, the same at every call."""

    def train(
        self, arrays: Arrays, images: int, examples: int, rng: np.random.Generator
    ) -> Arrays: ...


@dataclass
class Updates:
    """One round's checked replies."""

    differences: Differences
    senders: Sequence[Sender]
    counts: Floats
    model: Arrays
    layout: Layout
    round: int
    rng: np.random.Generator
    state: Arrays  # What the rule returned last round; checkpoints keep it.
    context: Server | None = None

    @classmethod
    def of(cls, rows: Any, counts: Any = None, seed: int = 0) -> "Updates":
        """Updates to a one-array model of zeros, for trying a rule out."""
        matrix = np.asarray(rows) + 0.0
        clients, width = matrix.shape
        return cls(
            Differences.of(matrix),
            senders=range(clients),
            counts=np.ones(clients) if counts is None else np.asarray(counts, dtype=float),
            model={"weights": np.zeros(width)},
            layout=Layout({"weights": (width,)}),
            round=1,
            rng=np.random.default_rng(seed),
            state={},
        )

    def __len__(self) -> int:
        return len(self.differences)

    @property
    def server(self) -> Server:
        if self.context is None:
            raise InputError(
                "this rule needs the server's data; give the strategy server=ModuleServer(network, "
                "data), from fbftl_flwr.training.module_server"
            )
        return self.context

    def model_after(self, update: Floats) -> Arrays:
        """The global model plus `update`, such as a row of `matrix`."""
        return self.model | {
            name: self.model[name] + update[span].reshape(self.model[name].shape)
            for name, span in self.layout.spans.items()
        }

    def logits(self, update: Floats, inputs: Any = None) -> Floats:
        """Of the global model plus `update`, on public images."""
        return self.server.logits(self.model_after(update), inputs)

    @property
    def matrix(self) -> Floats:
        """Row i is `senders[i]`'s weights minus the global ones. Other rules see edits to it."""
        return self.differences.matrix

    @matrix.setter
    def matrix(self, values: Floats) -> None:
        if np.shape(values) != self.matrix.shape:
            raise InputError(f"updates.matrix must keep its shape, {self.matrix.shape}")
        self.matrix[...] = values


@dataclass(frozen=True)
class Combined:
    """The step to add to the global weights, and each sender's share in it.

    Shares sum to 1, or are all 0 when the rule trusted nobody.
    """

    update: Floats
    shares: Floats
    note: str = ""
    state: Arrays = field(default_factory=dict)


@runtime_checkable
class Aggregator(Protocol):
    """A rule may also have `minimum`, the fewest updates that it can work with, and
    `needs_start = False` if it can combine replies without the weights that they started from."""

    def aggregate(self, updates: Updates) -> Combined: ...


def minimum_updates(aggregator: Aggregator) -> int:
    return int(getattr(aggregator, "minimum", 1))


@dataclass(frozen=True)
class ToldAttackers(Method):
    """Base of the rules that must be told how many attackers to expect."""

    attackers: int = setting(ge=0)
    needs_start: ClassVar[bool] = False

    @property
    def minimum(self) -> int:
        return 2 * self.attackers + 1

    def require_enough(self, updates: Updates) -> None:
        if len(updates) < self.minimum:
            raise InputError(f"{self} needs {self.minimum} updates, but got {len(updates)}")
