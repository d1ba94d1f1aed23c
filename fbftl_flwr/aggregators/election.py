"""Counting votes, and what hostile voters could have made of them.

Whole numbers decide everything, so no proof here depends on rounding.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.disk.hashing import Arrays, prefixed, under

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

UNKNOWN = -1
VOTERS = "vote"


def pack(models: list[Arrays]) -> Arrays:
    """The voters' arrays under one set of names."""
    named = (prefixed(f"{VOTERS}/{index}", model) for index, model in enumerate(models))
    return {name: array for own in named for name, array in own.items()}


def unpack(arrays: Arrays) -> list[Arrays]:
    """Empty if they hold no voters."""
    models: dict[int, Arrays] = {}
    for key, array in under(VOTERS, arrays).items():
        index, _, name = key.partition("/")
        models.setdefault(int(index), {})[name] = array
    return [models[index] for index in range(len(models))]


@dataclass(frozen=True, eq=False)
class Election:
    """Most votes win. A tie goes to the `casting` class if that is in it, and else to the first.

    A vote or a casting vote that is `UNKNOWN` is taken to go the worst way. Only `allowed` classes
    can win; with none, nothing does.
    """

    votes: Integers  # A class for each input and voter.
    classes: int
    casting: Integers | None = None
    allowed: Flags | None = None  # For each input and class.

    @property
    def winners(self) -> Integers:
        """By the known votes, and `UNKNOWN` where no class is allowed."""
        scores = np.where(self._allowed, self._scores, -1)
        return np.where(self._allowed.any(axis=1), scores.argmax(axis=1), UNKNOWN)

    def withstood(self, wanted: NDArray[Any]) -> Integers:
        """The most hostile voters against whom `wanted` surely wins; -1 if it need not even win.

        Their best is to leave `wanted` for one rival, which closes the gap by two votes each.
        """
        rows, voters = np.arange(len(self.votes)), self.votes.shape[1]
        rivals = self._allowed.copy()
        rivals[rows, wanted] = False
        best = np.where(rivals, self._scores, 0).max(axis=1)
        best += self._unknown * self._vote + self._unknown_casting
        most = np.maximum((self._scores[rows, wanted] - best - 1) // (2 * self._vote), -1)
        return np.where(self._allowed[rows, wanted], np.where(rivals.any(axis=1), most, voters), -1)

    def can_win(self, target: int, hostile: int) -> Flags:
        """Whether so many voters could elect `target`: they vote for it, and are taken from
        whichever rivals would still be ahead."""
        raised = self._scores[:, target] + (self._unknown + hostile) * self._vote
        ahead = self._scores - (raised + self._unknown_casting)[:, None]
        to_take = np.where(self._allowed & (ahead >= 0), ahead // self._vote + 1, 0)
        to_take[:, target] = 0
        possible: Flags = self._allowed[:, target] & (to_take.sum(axis=1) <= hostile)
        return possible

    @property
    def _vote(self) -> int:
        """What a vote adds to a score. A casting vote adds half, and an earlier place less."""
        return 2 * self.classes

    @cached_property
    def _scores(self) -> Integers:
        scores = np.tile(np.arange(self.classes)[::-1], (len(self.votes), 1))
        rows, voters = np.nonzero(self.votes != UNKNOWN)
        np.add.at(scores, (rows, self.votes[rows, voters]), self._vote)
        if self.casting is not None:
            scores += self.classes * (self.casting[:, None] == np.arange(self.classes))
        return scores

    @property
    def _unknown(self) -> Integers:
        return np.asarray((self.votes == UNKNOWN).sum(axis=1))

    @property
    def _unknown_casting(self) -> Integers | int:
        return 0 if self.casting is None else self.classes * (self.casting == UNKNOWN)

    @property
    def _allowed(self) -> Flags:
        return np.ones(self._scores.shape, bool) if self.allowed is None else self.allowed
