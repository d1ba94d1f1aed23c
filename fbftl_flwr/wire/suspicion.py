"""How far each client's updates stand out from the others', round after round.

The rule has no say. Its shares mean little under a mean or a median, and a rule that always turns
some clients away would accuse honest ones where nobody attacks.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from fbftl_flwr.aggregators.base import Sender
from fbftl_flwr.aggregators.linalg import NEGLIGIBLE_NORM, reciprocal
from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.disk.hashing import Arrays

Client = TypeVar("Client", bound=Sender)

# Together, these three make a suspect only in its third round or later.
THRESHOLD = 2.5
MOST_EVIDENCE = 6.0
NEWEST_WEIGHT = 0.2
FEWEST_UPDATES = 5  # Fewer do not show what is usual.
VALUES_AN_ARRAY = 2048
LEAST_SPREAD = 0.1  # Among nearly equal updates, a tiny difference is no evidence.
MAD_TO_DEVIATION = 1.4826
LEAST_SQUARE = 1e-9  # Under this, a sum of unit vectors is rounding, and has no direction.


class RandomColumns:
    """Random columns of each array of a round's replies."""

    def __init__(self, model: Arrays, rng: np.random.Generator) -> None:
        self._model, self._taken = model, dict[Sender, Arrays]()
        self._largest = max([VALUES_AN_ARRAY, *(array.size for array in model.values())])
        self._columns = {
            name: np.sort(rng.choice(array.size, min(array.size, VALUES_AN_ARRAY), replace=False))
            for name, array in model.items()
        }

    def add(self, sender: Sender, reply: Arrays) -> None:
        """This is several times faster while the reply is still in the processor's cache."""
        self._taken[sender] = {name: reply[name].take(own) for name, own in self._columns.items()}

    def updates(self, name: str, senders: Iterable[Sender]) -> Floats:
        """A row for each sender, scaled so that lengths are in proportion to the whole array's."""
        start = self._model[name]
        rows = np.array([self._taken[sender].pop(name) for sender in senders])
        values: Floats = rows.astype(np.result_type(np.float32, start, rows), copy=False)
        values -= start.take(self._columns[name])
        # Only ever down, so that the squares of a reply that passed its check fit in float32.
        values *= math.sqrt(max(VALUES_AN_ARRAY, start.size) / self._largest) / 4
        return values


def evidence_of(parts: Sequence[Floats]) -> list[float]:
    """How unusually long each update is, or how unusual its direction, whichever is more."""
    lengths = np.sqrt(sum(np.einsum("ij,ij->i", part, part).astype(float) for part in parts))
    # Each unit vector against the sum of all others', which is the total less itself.
    inverse = reciprocal(lengths)
    totals = [np.einsum("i,ij->j", inverse.astype(part.dtype), part) for part in parts]
    with_total = inverse * sum(map(partial(np.einsum, "ij,j->i"), parts, totals))
    own = (inverse * lengths) ** 2
    rest = sum(np.einsum("j,j", total, total) for total in totals) - 2 * with_total + own
    cosines = (with_total - own) / np.sqrt(np.maximum(rest, LEAST_SQUARE))
    unusual = np.maximum(_deviations(np.log(lengths + NEGLIGIBLE_NORM)), _deviations(-cosines))
    # Rounded, since the rounds' log keeps it.
    return [round(value, 2) for value in np.clip(unusual, 0, MOST_EVIDENCE).tolist()]


def _deviations(values: Floats) -> Floats:
    """From the median, in standard deviations that a minority cannot inflate at will."""
    excess = values - np.median(values)
    deviations: Floats = excess / max(MAD_TO_DEVIATION * np.median(np.abs(excess)), LEAST_SPREAD)
    return deviations


def scores_of(rounds: Iterable[Mapping[Client, float]]) -> dict[Client, float]:
    """A moving average of each client's evidence, over the rounds in which it has any."""
    scores: dict[Client, float] = {}
    for evidence in rounds:
        for client, value in evidence.items():
            scores[client] = (1 - NEWEST_WEIGHT) * scores.get(client, 0) + NEWEST_WEIGHT * value
    return scores


def suspects_among(scores: Mapping[Client, float]) -> list[Client]:
    """The highest score first."""
    suspects = [client for client, score in scores.items() if score >= THRESHOLD]
    return sorted(suspects, key=lambda client: -scores[client])
