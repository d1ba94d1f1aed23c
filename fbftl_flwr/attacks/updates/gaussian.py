"""Random updates (Blanchard et al. 2017)."""

from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import AttackRound
from fbftl_flwr.methods.description import About, Method, setting


@dataclass(frozen=True)
class Gaussian(Method):
    """No fixed deviation suits every model, so it is a multiple of an honest coordinate's size."""

    about = About(
        "gaussian",
        "Each attacker sends noise.",
        source="Blanchard et al. 2017",
        assumes="Attacker owns its client.",
        excludes=("attack.name",),
    )

    strength: float | None = setting(
        200.0, "How many times as long the noise is as an honest update.", gt=0, le=1e6
    )

    def craft(self, seen: AttackRound) -> Floats:
        size = float(np.sqrt(np.square(seen.honest).mean()))
        return seen.rng.normal(0, (self.strength or 1) * size, seen.own.shape)
