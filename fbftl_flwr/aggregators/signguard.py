"""SignGuard (Xu et al. 2022)."""

import math
from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.clip import clipped_mean
from fbftl_flwr.aggregators.clustering import mean_shift
from fbftl_flwr.aggregators.linalg import row_norms
from fbftl_flwr.methods.description import About, Method

SHORTEST, LONGEST = 0.1, 3  # In median norms.
SEEN_SHARE = 0.1


@dataclass(frozen=True)
class SignGuard(Method):
    """Cluster the clients by how many positive, zero and negative values they have in a random
    tenth of the model. Average those in the largest cluster whose norms are ordinary, each clipped
    to the median norm of all."""

    about = About(
        "signguard",
        "Admits updates with ordinary norms and shares of signs, and clips them.",
        source="Xu et al. 2022",
        assumes="Attackers are a minority, and change the shares of signs.",
    )

    def aggregate(self, updates: Updates) -> Combined:
        rows = updates.differences
        length = math.ceil(SEEN_SHARE * rows.width)
        first = int(updates.rng.integers(rows.width - length + 1))
        seen = rows.columns(slice(first, first + length))
        signs = np.count_nonzero([seen > 0, seen == 0, seen < 0], axis=2).T
        labels = mean_shift(signs / np.maximum(1, signs.max(axis=0)))
        typical = labels == np.bincount(labels[labels >= 0]).argmax()
        norms = row_norms(rows)
        median = float(np.median(norms))
        ordinary = (SHORTEST * median < norms) & (norms < LONGEST * median)
        return clipped_mean(updates, typical & ordinary, norms, median)
