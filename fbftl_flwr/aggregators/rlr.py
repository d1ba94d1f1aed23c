"""The robust learning rate."""

import math
from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.aggregators.mean import Mean
from fbftl_flwr.methods.description import About, Method, setting


@dataclass(frozen=True)
class Rlr(Method):
    """The mean, reversed where |sum of signs| < threshold (Ozdayi et al. 2021).

    The default threshold is 40% of the updates, as in the authors' run with ten clients.
    """

    about = About(
        "rlr",
        "Reverses coordinates on which too few signs agree.",
        source="Ozdayi et al. 2021",
        assumes="Fewer attackers than votes.",
    )

    threshold: int | None = setting(
        None, "RLR's threshold. Default: 40% of the updates.", key="votes", ge=1
    )

    @property
    def minimum(self) -> int:
        return self.threshold or 1

    def aggregate(self, updates: Updates) -> Combined:
        threshold = math.ceil(2 * len(updates) / 5) if self.threshold is None else self.threshold

        def agreement(block: Floats) -> Floats:
            votes: Floats = np.abs(np.sign(block).sum(axis=0))
            return votes

        mean = Mean().aggregate(updates)
        agreed = updates.differences.reduce_columns(agreement) >= threshold
        return Combined(np.where(agreed, mean.update, -mean.update), mean.shares)
