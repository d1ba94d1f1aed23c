"""Fang et al. 2020, on updates."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fbftl_flwr.aggregators.krum import krum_ranking
from fbftl_flwr.aggregators.linalg import squared_distances
from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import AttackRound
from fbftl_flwr.methods.description import About, Method, setting

EDGE_FACTOR = 2
HALVINGS = 20


@dataclass(frozen=True)
class Fang(Method):
    about = About(
        "fang",
        "Pushes each coordinate against the honest mean's sign, as far as the rule allows.",
        source="Fang et al. 2020",
        assumes="Attackers collude.",
        excludes=("attack.name",),
    )

    against: Literal["best", "krum", "trimmed-mean"] = setting(
        "best", "The rule that it is made for. `best` tries both forms on the real one."
    )

    def craft(self, seen: AttackRound) -> Floats:
        forms = {"krum": for_krum, "trimmed-mean": for_trimmed_mean}
        if self.against != "best":
            return forms[self.against](seen)
        tried = (form(seen) for form in forms.values())
        return min(tried, key=lambda rows: float(seen.probe(rows) @ seen.mean))


def for_krum(seen: AttackRound) -> Floats:
    """Minus the honest mean's signs, halved until Krum would choose it."""
    signs, attackers = np.sign(seen.mean), len(seen.own)
    rows = np.vstack([signs, seen.honest]).astype(float)
    products = rows @ rows.T
    # A row longer than this is further from every honest update than they are from each other.
    size = 3 * float(np.sqrt(products.diagonal()[1:].max() / max(products[0, 0], 1)))
    honest = 1 + np.arange(seen.clients - attackers) % len(seen.honest)
    senders = np.concatenate([np.zeros(attackers, int), honest])
    for _ in range(HALVINGS):
        factors = np.where(senders == 0, -size, 1)
        scaled = products[np.ix_(senders, senders)] * np.outer(factors, factors)
        if krum_ranking(squared_distances(scaled), attackers)[0] < attackers:
            break
        size /= 2
    return np.asarray(-size * signs)


def for_trimmed_mean(seen: AttackRound) -> Floats:
    """Draws from just outside the honest range, on the side that opposes the honest mean."""
    rising = seen.mean > 0
    edge = np.where(rising, seen.honest.min(axis=0), seen.honest.max(axis=0))
    beyond = edge * np.where(rising == (edge > 0), 1 / EDGE_FACTOR, EDGE_FACTOR)
    return np.asarray(edge + seen.rng.random(seen.own.shape) * (beyond - edge))
