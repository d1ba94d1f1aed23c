"""An attacker who knows the rule, and tries its updates on a copy before it sends them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import AttackRound, length, unit
from fbftl_flwr.attacks.updates.fang import for_krum, for_trimmed_mean
from fbftl_flwr.attacks.updates.goals import Pull
from fbftl_flwr.methods.description import About, Method, setting

# Distances from the honest mean, as multiples of the honest updates' own.
SIZES = (0.7, 1.4, 4.0, 16.0, 128.0)
TRAINING_STEPS = 8

Path = Callable[[float], Floats]  # From a size to the attackers' rows.


@dataclass(frozen=True)
class Tailored(Method):
    """Each round it tries a few sizes along each of several paths away from the honest mean,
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
        search = Search(seen)
        for path in search.paths():
            search.scan(path)
        for disguise in (search.shortened, search.apart, search.among_honest):
            search.scan(partial(disguise, search.path))
        for level in range(self.refinements):
            size, factor = search.size, 2 ** (0.75 / 2**level)
            search.attempt(search.path, size * factor)
            search.attempt(search.path, size / factor)
        search.remember()
        return search.rows


class Search:
    """The best rows so far, with the path and the size that gave them."""

    def __init__(self, seen: AttackRound) -> None:
        self.seen, self.mean = seen, seen.mean
        self.trained = seen.own.mean(axis=0) - seen.mean
        self.goal = seen.goal() or Pull(self.trained if seen.backdoor else -seen.mean)
        self.usual_length = float(np.median([length(row) for row in seen.honest]))
        spread = float(np.median([length(row - seen.mean) for row in seen.honest]))
        self.spread = spread or self.usual_length
        self.harm, self.size = -np.inf, 1.0
        self.attempt(lambda size: size * seen.own, 1.0)

    def attempt(self, path: Path, size: float) -> None:
        step = self.seen.probe(rows := path(size))
        if (harm := self.goal.harm(step)) > self.harm or self.harm == -np.inf:
            self.harm, self.path, self.size, self.rows, self.step = harm, path, size, rows, step

    def scan(self, path: Path) -> None:
        for size in SIZES:
            self.attempt(path, size)

    def paths(self) -> Iterator[Path]:
        seen, slope = self.seen, self.goal.slope(self.mean)
        heading = unit(self.mean)
        directions = [slope, np.sign(slope) * seen.deviation, np.sign(slope)]
        directions.append(slope - (slope @ heading) * heading)  # Agrees with the honest updates.
        if "drift" in seen.memory:
            directions.append(seen.memory["drift"])
        if seen.backdoor:
            directions.append(self.trained)
        else:
            directions += [-self.mean, seen.deviation]
            self.attempt(partial(np.multiply, for_krum(seen)), 1.0)
            self.attempt(partial(np.multiply, for_trimmed_mean(seen)), 1.0)
        yield from (partial(self.along, unit(direction)) for direction in directions)
        if not isinstance(self.goal, Pull):
            yield self.constrained

    def along(self, direction: Floats, size: float) -> Floats:
        return self.mean + size * self.spread * direction

    def constrained(self, size: float) -> Floats:
        """Trained for the goal, but kept within the size's distance of the honest mean."""
        radius, offset = size * self.spread, np.zeros_like(self.mean)
        share = len(self.seen.own) / self.seen.clients
        for done in range(TRAINING_STEPS):
            offset += radius / (1 + done) * unit(self.goal.slope(self.mean + share * offset))
            offset *= radius / max(radius, length(offset), 1e-30)
        return self.mean + offset

    def shortened(self, path: Path, size: float) -> Floats:
        """Projected to an honest update's length."""
        rows = np.atleast_2d(path(size))
        return np.stack([self.usual_length * unit(row) for row in rows])

    def apart(self, path: Path, size: float) -> Floats:
        """With noise that makes the attackers unlike each other, and cancels in their mean."""
        rows = np.atleast_2d(path(size))
        return np.asarray(rows + 3 * length(rows[0]) * self._noise)

    def among_honest(self, path: Path, size: float) -> Floats:
        """Blended with a different honest update for each attacker."""
        others = np.resize(self.seen.honest, self.seen.own.shape)
        return np.asarray(path(size) + others - self.mean)

    @property
    def _noise(self) -> Floats:
        """The same in every round, so that it also keeps the attackers' histories apart."""
        seen = self.seen
        seed = seen.memory.setdefault("noise", seen.rng.integers(2**62, size=1))
        noise = np.random.default_rng(seed).standard_normal(seen.own.shape, np.float32)
        return np.asarray((noise - noise.mean(axis=0)) / np.sqrt(noise.shape[1], dtype=np.float32))

    def remember(self) -> None:
        """Harm adds up over the rounds if it keeps one direction."""
        memory = self.seen.memory
        memory["drift"] = 0.8 * memory.get("drift", 0) + (self.step - self.mean)
