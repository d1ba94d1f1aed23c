"""A little is enough (Baruch et al. 2019)."""

from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import AttackRound, length
from fbftl_flwr.methods.description import About, Method, setting

SEARCHED = 1.5 * 2.0 ** np.arange(-1, 6)


@dataclass(frozen=True)
class Alie(Method):
    """The paper's z is about 0 in a small federation, where it would send the honest mean."""

    about = About(
        "alie",
        "All attackers send the honest mean plus z standard deviations.",
        source="Baruch et al. 2019",
        assumes="Attackers collude.",
        excludes=("attack.name",),
    )

    strength: float | None = setting(
        None, "z. Unset, each round takes the z up to 48 that moves the rule most.", gt=0, le=1e6
    )

    def craft(self, seen: AttackRound) -> Floats:
        if self.strength:
            return seen.mean + self.strength * seen.deviation
        tried = (seen.mean + float(z) * seen.deviation for z in SEARCHED)
        return max(tried, key=lambda row: length(seen.probe(row) - seen.mean))
