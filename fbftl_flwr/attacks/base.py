"""What an attack is given, and what it may return."""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.training.learner import Learner
from fbftl_flwr.training.reference import Reference


@dataclass(frozen=True, eq=False)
class AttackContext:
    reference: Reference
    target: int
    rng: np.random.Generator
    member: tuple[int, int] | None = None  # Which attacker of how many; None at test time.
    patch: Tensor | None = None  # What an `PerRoundAttack` attack has learned so far.
    # An attack may leave a value for each image here: "mask", "heat", "flat", "first_loss" and
    # "last_loss" reach the results, and pixels outside "mask" are restored.
    notes: dict[str, Tensor] = field(default_factory=dict)


@runtime_checkable
class Attack(Protocol):
    """Changes pixels and nothing else; the caller clamps, rounds, relabels and scores."""

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        """Triggered versions of float images in [0, 1], of shape (N, C, H, W)."""


@runtime_checkable
class PerRoundAttack(Protocol):
    """An attack whose trigger follows the global model from round to round."""

    def adapt(
        self, learner: Learner, arrays: Arrays, samples: Samples, context: AttackContext
    ) -> Tensor:
        """The next `patch`, which all attackers then share."""
