"""FLAME (Nguyen et al. 2022)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.clip import clipped_mean
from fbftl_flwr.aggregators.clustering import density_clusters, equidistant
from fbftl_flwr.aggregators.linalg import cosines, gram, inner_products
from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.methods.description import About, Method, setting


def majority_cluster(distances: Floats) -> tuple[NDArray[np.bool_], str]:
    """Who is in the cluster that holds more than half of the clients, and any remark on it."""
    count = len(distances)
    if count < 3:
        return np.ones(count, dtype=bool), "too few updates to cluster; all were admitted"
    if equidistant(distances):
        return np.ones(count, dtype=bool), "no update stands out; all were admitted"
    admitted = density_clusters(distances, count // 2 + 1) >= 0
    return admitted, "" if admitted.any() else "no majority cluster; the model is unchanged"


@dataclass(frozen=True)
class Flame(Method):
    """Admit the majority cluster by cosine distance, clip to the median norm S of all updates,
    average, and add N(0, (noise * S)²).

    The paper's equation compares weights; its prose, and FB-FTL, compare updates.
    """

    about = About(
        "flame",
        "Clusters, clips to the median norm, adds noise.",
        source="Nguyen et al. 2022",
        assumes="Attackers are a minority.",
    )

    noise: float = setting(0.001, "The noise's standard deviation, in median norms.", ge=0)
    compare: Literal["updates", "weights"] = setting(
        "updates", "What FLAME clusters: `updates` or `weights`."
    )

    def aggregate(self, updates: Updates) -> Combined:
        products = gram(updates.differences)
        norms = np.sqrt(np.diag(products))
        if self.compare == "weights":
            start = updates.layout.flatten(updates.model).astype(np.float64)
            along = inner_products(updates.differences, start)
            products = products + np.add.outer(along, along) + np.einsum("i,i", start, start)
        admitted, note = majority_cluster(1 - cosines(products))
        bound = float(np.median(norms))
        mean = clipped_mean(updates, admitted, norms, bound)
        update = mean.update
        if admitted.any() and self.noise:
            update += updates.rng.normal(0, self.noise * bound, len(update))
        return Combined(update, mean.shares, note)
