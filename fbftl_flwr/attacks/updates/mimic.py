"""Mimic (Karimireddy et al. 2022)."""

from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import AttackRound, unit
from fbftl_flwr.methods.description import About, Method


@dataclass(frozen=True)
class Mimic(Method):
    """The first round fixes the direction in which the honest updates differ most. Following that
    direction, and not one client, also works when clients are sampled."""

    about = About(
        "mimic",
        "All attackers copy the honest update that stands out most.",
        source="Karimireddy et al. 2022",
        assumes="Attackers collude; clients' data differ.",
        excludes=("attack.name",),
    )

    def craft(self, seen: AttackRound) -> Floats:
        offsets = (seen.honest - seen.mean).astype(float)
        if "direction" not in seen.memory:
            along = np.linalg.eigh(offsets @ offsets.T).eigenvectors[:, -1]
            seen.memory["direction"] = unit(along @ offsets) * np.sign(max(along, key=abs))
        return np.asarray(seen.honest[np.argmax(offsets @ seen.memory["direction"])])
