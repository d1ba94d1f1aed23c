"""What an update attack is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.disk.hashing import Arrays


class Goal(Protocol):
    """How well a step from the global model serves the attackers, judged on their own data."""

    def harm(self, step: Floats) -> float: ...

    def slope(self, step: Floats) -> Floats:
        """The direction in which to move for more harm."""


@dataclass(frozen=True, eq=False)
class AttackRound:
    """An update is a client's trainable weights minus the global ones, as one row."""

    honest: Floats  # The honest updates or, if attackers cannot see those, their own clean ones.
    own: Floats  # What each attacker's training gave, on its poisoned data if it has any.
    clients: int  # How many updates the server gets, the attackers' included.
    probe: Callable[[Floats], Floats]  # From the attackers' rows to the step of a copy of the rule.
    rng: np.random.Generator
    memory: Arrays = field(default_factory=dict)  # What is put here is there in the next round.
    # It gives None if the attackers' data or the model is out of reach.
    goal: Callable[[], Goal | None] = lambda: None
    backdoor: bool = False  # Whether they aim at a backdoor, and not at accuracy.

    @classmethod
    def of(
        cls, honest: Any, own: Any, probe: Callable[[Floats], Floats] | None = None, **options: Any
    ) -> "AttackRound":
        """For trying an attack out, by default against the plain mean."""
        honest, own = np.asarray(honest, float), np.asarray(own, float)

        def mean(rows: Floats) -> Floats:
            return np.asarray(np.vstack([np.broadcast_to(rows, own.shape), honest]).mean(axis=0))

        clients, rng = len(honest) + len(own), np.random.default_rng(0)
        return cls(honest, own, clients, probe or mean, rng, **options)

    @cached_property
    def mean(self) -> Floats:
        return np.asarray(self.honest.mean(axis=0))

    @cached_property
    def deviation(self) -> Floats:
        """Of each coordinate, over the honest updates."""
        return np.asarray(self.honest.std(axis=0, ddof=int(len(self.honest) > 1)))

    @property
    def reversing_factor(self) -> float:
        """Attackers who send this multiple of minus the honest mean turn the mean right round."""
        return (2 * self.clients - len(self.own)) / len(self.own)


class UpdateAttack(Protocol):
    def craft(self, seen: AttackRound) -> Floats:
        """One row for each attacker, or one row that all of them send."""


def length(vector: Floats) -> float:
    return float(np.sqrt(np.square(vector, dtype=np.float64).sum()))


def unit(vector: Floats) -> Floats:
    return vector / (length(vector) or 1)
