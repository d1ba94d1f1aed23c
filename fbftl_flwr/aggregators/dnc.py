"""Divide and conquer (Shejwalkar and Houmansadr 2021)."""

from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.base import Combined, ToldAttackers, Updates
from fbftl_flwr.aggregators.linalg import gram, weighted_sum
from fbftl_flwr.aggregators.matrix import Differences, Floats, Layer
from fbftl_flwr.methods.description import About, setting


def outlier_scores(rows: Differences) -> Floats:
    """Each centred row's squared projection on their top right singular vector."""
    products = gram(rows)
    means = products.mean(axis=0)
    values, vectors = np.linalg.eigh(products - np.add.outer(means, means) + means.mean())
    scores: Floats = max(0, values[-1]) * vectors[:, -1] ** 2
    return scores


def _sample(rows: Differences, count: int, rng: np.random.Generator) -> Differences:
    chosen, layers = np.sort(rng.choice(rows.width, count, replace=False)), []
    for start, own in rows.layers:
        inside = chosen[chosen < len(start)]
        layers.append(Layer(start[inside], [row[inside] for row in own]))
        chosen = chosen[len(inside) :] - len(start)
    return Differences(layers)


@dataclass(frozen=True)
class Dnc(ToldAttackers):
    """Drop the f updates that lie furthest along the direction of greatest spread, and average.

    The paper looks at a random sample of coordinates, outside which a huge value passes unseen.
    Looking at all of them costs no more than Krum does, so that is the default.
    """

    about = About(
        "dnc",
        "Drops the f updates furthest along the direction of greatest spread.",
        source="Shejwalkar and Houmansadr 2021",
        assumes="n > 2f, and attackers deviate along one direction.",
    )

    coordinates: int | None = setting(
        None, "Coordinates that DnC samples. Default: all.", key="dnc_coordinates", ge=1
    )

    def aggregate(self, updates: Updates) -> Combined:
        self.require_enough(updates)
        seen, keep = updates.differences, len(updates) - self.attackers
        if self.coordinates and self.coordinates < seen.width:
            seen = _sample(seen, self.coordinates, updates.rng)
        shares = np.zeros(len(updates))
        shares[outlier_scores(seen).argsort(kind="stable")[:keep]] = 1 / keep
        return Combined(weighted_sum(updates.differences, shares), shares)
