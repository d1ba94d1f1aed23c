"""An attacker who knows the rule, and tries its updates on a copy before it sends them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import AttackRound, Goal, length, unit
from fbftl_flwr.attacks.updates.fang import for_krum, for_trimmed_mean
from fbftl_flwr.methods.description import About, Method, setting

# Distances from the honest mean, as multiples of the honest updates' own.
SIZES = (0.6, 1.5, 6.0, 64.0)
TRAINING_STEPS = 6
DECAY = 0.8

Path = Callable[[float], Floats]  # From a size to the attackers' rows.


@dataclass(frozen=True)
class Tailored(Method):
    """Each round it tries a few sizes in each of several directions away from the honest mean,
    disguises the best in several ways, and narrows down its size."""

    about = About(
        "tailored",
        "Probes a copy of the rule for the most harm, or the most backdoor, that gets through.",
        source="Ours",
        assumes="Attackers collude, and know the rule and its memory but not its random draws.",
    )

    refinements: int = setting(
        3, "How often the tailored attacker narrows down its best size.", ge=0, le=30
    )

    knows_rule: ClassVar[bool] = True

    def craft(self, seen: AttackRound) -> Floats:
        search = _for_backdoor(seen) if seen.backdoor else _for_accuracy(seen)
        best = search.path
        for disguise in (search.shortened, search.apart, search.among_honest, search.by_worst):
            search.scan(partial(disguise, best))
        for level in range(self.refinements):
            size, factor = search.size, 2 ** (0.75 / 2**level)
            search.attempt(search.path, size * factor)
            search.attempt(search.path, size / factor)
        return search.rows


@dataclass(frozen=True)
class Pull:
    """The further along `direction`, the better."""

    direction: Floats

    def harm(self, step: Floats) -> float:
        return float(np.einsum("i,i", step, self.direction, dtype=float))

    def slope(self, step: Floats) -> Floats:
        return self.direction


def _for_accuracy(seen: AttackRound) -> "Search":
    """The worst step for this round alone is undone in the next. So the attackers push in a steady
    direction: against what honest clients have asked for so far, and towards lasting errors."""
    memory = seen.memory
    memory["asked"] = memory.get("asked", 0) + seen.mean
    direction = -unit(memory["asked"])
    if goal := seen.goal():
        memory["errors"] = DECAY * memory.get("errors", 0) + unit(goal.slope(seen.mean))
        direction = direction + unit(memory["errors"])
    search = Search(seen, Pull(direction))
    for rows in (for_krum(seen), for_trimmed_mean(seen)):
        search.attempt(partial(np.multiply, rows), 1.0)
    search.follow(direction)
    return search


def _for_backdoor(seen: AttackRound) -> "Search":
    trained, goal = seen.own.mean(axis=0) - seen.mean, seen.goal()
    search = Search(seen, goal or Pull(trained))
    if goal:
        search.scan(partial(search.along, unit(trained)))
    search.follow(_trained_near(seen, goal, 2 * search.spread) if goal else trained)
    return search


def _trained_near(seen: AttackRound, goal: Goal, radius: float) -> Floats:
    """An offset from the honest mean that is trained for the goal, but stays within `radius`."""
    offset = np.zeros_like(seen.mean)
    for done in range(TRAINING_STEPS):
        offset += radius / (1 + done) * unit(goal.slope(seen.mean + offset))
        offset *= radius / max(radius, length(offset), 1e-30)
    return offset


class Search:
    """The best rows so far, with the path and the size that gave them."""

    def __init__(self, seen: AttackRound, goal: Goal) -> None:
        self.seen, self.goal, self.mean = seen, goal, seen.mean
        self.usual_length = float(np.median([length(row) for row in seen.honest]))
        spread = float(np.median([length(row - seen.mean) for row in seen.honest]))
        self.spread = spread or self.usual_length
        self.harm, self.size = -np.inf, 1.0
        self.attempt(partial(np.multiply, seen.own), 1.0)

    def attempt(self, path: Path, size: float) -> None:
        harm = self.goal.harm(self.seen.probe(rows := path(size)))
        if harm > self.harm or not self.harm > -np.inf:
            self.harm, self.path, self.size, self.rows = harm, path, size, rows

    def scan(self, path: Path) -> None:
        for size in SIZES:
            self.attempt(path, size)

    def follow(self, direction: Floats) -> None:
        """As it is; in each coordinate's own measure; and without opposing the honest mean."""
        heading, signs = unit(self.mean), np.sign(direction)
        sideways = direction - np.einsum("i,i", direction, heading) * heading
        for form in (direction, signs * self.seen.deviation, sideways):
            self.scan(partial(self.along, unit(form)))

    def along(self, direction: Floats, size: float) -> Floats:
        return self.mean + size * self.spread * direction

    def shortened(self, path: Path, size: float) -> Floats:
        """Projected to an honest update's length."""
        return np.stack([self.usual_length * unit(row) for row in np.atleast_2d(path(size))])

    def apart(self, path: Path, size: float) -> Floats:
        """With noise that makes the attackers unlike each other, and cancels in their mean."""
        rows = np.atleast_2d(path(size))
        return np.asarray(rows + 3 * length(rows[0]) * self._noise)

    def among_honest(self, path: Path, size: float) -> Floats:
        """Blended with a different honest update for each attacker."""
        return np.asarray(path(size / 2) - self.mean + np.resize(self._ranked, self.seen.own.shape))

    def by_worst(self, path: Path, size: float) -> Floats:
        """Blended with the honest update that serves the attackers best."""
        return np.asarray(path(size / 4) - self.mean + self._ranked[0])

    @cached_property
    def _ranked(self) -> Floats:
        honest = self.seen.honest
        return honest[np.argsort(-np.einsum("ij,j", honest, self.goal.slope(self.mean)))]

    @cached_property
    def _noise(self) -> Floats:
        """The same in every round, so that it also keeps the attackers' histories apart."""
        seen = self.seen
        seed = seen.memory.setdefault("noise", seen.rng.integers(2**62, size=1))
        noise = np.random.default_rng(seed).standard_normal(seen.own.shape, np.float32)
        return np.asarray((noise - noise.mean(axis=0)) / np.sqrt(noise.shape[1], dtype=np.float32))
