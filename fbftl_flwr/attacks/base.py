"""What an attack is given, and what it may return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.text_backbone import tokeniser_of
from fbftl_flwr.texts.tokens import Tokeniser
from fbftl_flwr.training.learner import Learner
from fbftl_flwr.training.reference import Reference


@dataclass(frozen=True, eq=False)
class KnownModel:
    """What an attack with `knows_defences = True` aims at."""

    bare: nn.Module
    deployed: nn.Module  # The same model behind the defences.
    digest: str | None
    final: bool = False  # Whether this is a second try, on the model after the last round.


@runtime_checkable
class TwoRoutes(Protocol):
    """A deployed module that treats the images that it flags differently."""

    def route(self, pixels: Tensor, *, flagged: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The logits on one route, a penalty that falls as an image gets onto it, and how far
        each image is on it."""


@runtime_checkable
class Vetoes(Protocol):
    """A deployed module that looks at several views of an image, any of which may veto a class."""

    def objections(self, pixels: Tensor) -> Tensor:
        """For each image, view and class, a number that is positive if that view vetoes it."""

    def exposed_masks(self, vetoes: Tensor, masks: Tensor) -> Tensor:
        """For each image, whether no view that hides its whole mask vetoes the class.

        `vetoes` are those of one class, for each image and view.
        """

    def exposed_squares(self, vetoes: Tensor, side: int) -> Tensor:
        """Likewise for each image and each position of a square, row by row."""


@dataclass(frozen=True, eq=False)
class AttackContext:
    reference: Reference
    target: int
    rng: np.random.Generator
    member: tuple[int, int] | None = None  # Which attacker of how many; None at test time.
    patch: Tensor | None = None  # What a `PerRoundAttack` has learned so far.
    known: KnownModel | None = None
    # An attack may leave a value for each image here: "mask", "heat", "flat", "first_loss" and
    # "last_loss" reach the results, and pixels outside "mask" are restored. An attack on texts
    # may leave "control": packed texts that have random words in the trigger's places.
    notes: dict[str, Tensor] = field(default_factory=dict)
    # The positions of each chunk that it is given, with that chunk's generator.
    chunk_rngs: Sequence[tuple[slice, np.random.Generator]] = ()

    @property
    def tokeniser(self) -> Tokeniser:
        return tokeniser_of(self.reference.model)


@runtime_checkable
class Attack(Protocol):
    """Changes pixels and nothing else; the caller clamps, rounds, relabels and scores.

    It may set `knows_defences`, `needs_target_images` or `uses_lpips` to true, and also `cached` if
    its repr shows all that decides its triggers. If no image affects another's trigger, it may set
    `by_image` and draw from `chunk_rngs`; a GPU then gives it several chunks at once. It may have
    `check_model(model, pixels)`, to raise `InputError` before any training.
    """

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        """Triggered versions of float images in [0, 1], of shape (N, C, H, W)."""


@runtime_checkable
class TextAttack(Protocol):
    """Changes texts and nothing else; the caller relabels and scores.

    It may have `check(tokeniser)`, to raise `InputError` before any training.
    """

    def rewrite(self, texts: list[str], labels: Tensor, context: AttackContext) -> list[str]:
        """Triggered versions of the texts."""


@runtime_checkable
class PerRoundAttack(Protocol):
    """An attack whose trigger follows the global model from round to round."""

    def adapt(
        self, learner: Learner, arrays: Arrays, samples: Samples, context: AttackContext
    ) -> Tensor:
        """The next `patch`, which all attackers then share."""


@dataclass(frozen=True, eq=False)
class LabelContext:
    classes: int  # How many there are.
    target: int
    source: int | None
    rng: np.random.Generator


@runtime_checkable
class LabelAttack(Protocol):
    """Changes labels and nothing else. It has no trigger, so it is scored by the accuracy lost."""

    def relabel(self, labels: Tensor, context: LabelContext) -> Tensor:
        """A class for each label. The caller applies `attack.poison_rate` of the changes."""
