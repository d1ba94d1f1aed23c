"""Steps that replace a round's updates by mixtures of them before a rule sees them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from fbftl_flwr.aggregators.base import Aggregator, Combined, Sender, Updates, minimum_updates
from fbftl_flwr.aggregators.linalg import influence, normalised, row_norms
from fbftl_flwr.aggregators.matrix import Differences, Floats
from fbftl_flwr.runtime.errors import InputError


class Mixed(NamedTuple):
    """`origins[i, j]` is the part that the step's update j has in the new update i."""

    updates: Updates
    origins: Floats

    @classmethod
    def of(
        cls,
        updates: Updates,
        weights: Floats,
        *,
        senders: Sequence[Sender] | None = None,
        norms: Floats | None = None,
    ) -> "Mixed":
        """New update i is `weights[i] @ updates.matrix`. `norms` saves measuring them again."""
        old = updates.differences
        # Equal mixtures are formed once, so they tie exactly.
        distinct, positions = np.unique(weights, axis=0, return_inverse=True)
        rows = np.empty((len(distinct), old.width), old.dtype)
        for span in old.spans:
            rows[:, span] = distinct @ old.columns(span).astype(np.float64)
        members = weights != 0
        mixed = replace(
            updates,
            differences=Differences.of([rows[position] for position in positions.ravel()]),
            senders=updates.senders if senders is None else senders,
            counts=members @ updates.counts / max(1, members.sum(axis=1).max()),
        )
        parts = influence(np.abs(weights), row_norms(old) if norms is None else norms)
        return cls(mixed, parts / np.maximum(1, parts.sum(axis=1, keepdims=True)))


@runtime_checkable
class Preaggregator(Protocol):
    """Like a rule, a step may have `minimum` and `needs_start`. One that returns fewer updates than
    it gets has `inputs_for(outputs)`, the fewest from which it makes that many."""

    def preaggregate(self, updates: Updates) -> Mixed: ...


@dataclass(frozen=True)
class Preaggregated:
    """Runs the steps in order, then the rule, and traces the rule's shares back to the senders."""

    steps: Sequence[Preaggregator]
    rule: Aggregator

    def __post_init__(self) -> None:
        if not isinstance(self.steps, Sequence) or not all(
            isinstance(step, Preaggregator) and not isinstance(step, type) for step in self.steps
        ):
            raise InputError(f"expected a list of steps, such as [Nnm(2)], but got {self.steps!r}")
        if isinstance(self.rule, type) or not isinstance(self.rule, Aggregator):
            raise InputError(f"expected a rule after the steps, but got {self.rule!r}")
        object.__setattr__(self, "steps", tuple(self.steps))

    @property
    def minimum(self) -> int:
        needed = minimum_updates(self.rule)
        for step in reversed(self.steps):
            needed = max(getattr(step, "inputs_for", int)(needed), getattr(step, "minimum", 1))
        return needed

    @property
    def needs_start(self) -> bool:
        return any(getattr(part, "needs_start", True) for part in (*self.steps, self.rule))

    def aggregate(self, updates: Updates) -> Combined:
        if len(updates) < self.minimum:
            raise InputError(f"{self} needs {self.minimum} updates, but got {len(updates)}")
        origins: Floats = np.eye(len(updates))
        for step in self.steps:
            updates, own = step.preaggregate(updates)
            origins = np.einsum("ij,jk", own, origins)
        combined = self.rule.aggregate(updates)
        return replace(combined, shares=normalised(np.einsum("i,ij", combined.shares, origins)))
