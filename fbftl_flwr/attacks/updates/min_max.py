"""Min-Max (Shejwalkar and Houmansadr 2021), in closed form."""

from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.linalg import squared_distances
from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import AttackRound
from fbftl_flwr.attacks.updates.directions import Direction, against, direction_setting
from fbftl_flwr.methods.description import About, Method


@dataclass(frozen=True)
class MinMax(Method):
    about = About(
        "min-max",
        "Goes as far from any honest update as two honest ones lie apart.",
        source="Shejwalkar and Houmansadr 2021",
        assumes="Attackers collude.",
        excludes=("attack.name",),
    )

    direction: Direction = direction_setting()

    def craft(self, seen: AttackRound) -> Floats:
        way, offsets = against(seen, self.direction), (seen.mean - seen.honest).astype(float)
        products, along = offsets @ offsets.T, offsets @ way
        room = along**2 + squared_distances(products).max() - products.diagonal()
        return seen.mean + float((np.sqrt(np.maximum(room, 0)) - along).min()) * way
