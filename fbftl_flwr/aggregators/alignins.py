"""AlignIns (Xu et al. 2025)."""

from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.clip import clipped_mean
from fbftl_flwr.aggregators.linalg import inner_products, reciprocal, row_norms
from fbftl_flwr.aggregators.matrix import Differences, Floats
from fbftl_flwr.methods.description import About, Method, setting

LARGEST_SHARE = 0.3
# Both measures lie in [-1, 1], where a smaller deviation is only rounding.
LEAST_DEVIATION = 1e-12


def sign_agreement(rows: Differences) -> Floats:
    """The share of each row's largest values, ties included, that have the majority's sign."""
    majority = rows.reduce_columns(lambda block: np.sign(np.sign(block).sum(axis=0)))
    position = rows.width - max(1, int(LARGEST_SHARE * rows.width))

    def agreement(row: Floats) -> float:
        sizes = np.abs(row)
        largest = sizes >= np.partition(sizes, position)[position]
        agreeing = largest & (np.sign(row) == majority)
        return float(np.count_nonzero(agreeing) / np.count_nonzero(largest))

    return np.array([agreement(rows.row(index)) for index in range(len(rows))])


def deviations(values: Floats) -> Floats:
    """From the median, in standard deviations."""
    if values.std() < LEAST_DEVIATION:
        return np.zeros(len(values))
    scores: Floats = np.abs(values - np.median(values)) / values.std()
    return scores


@dataclass(frozen=True)
class AlignIns(Method):
    """Admit the updates that are near the median both in their cosine with the global weights and
    in how their signs agree with the majority. Clip them to their median norm, and average.

    One reply can set the median of one or two, so with so few admitted it is the median of all.
    """

    about = About(
        "alignins",
        "Admits updates with an ordinary direction and signs, and clips them.",
        source="Xu et al. 2025",
        assumes="Attackers are a minority. It turns many honest clients away.",
    )

    radius: float = setting(
        1.0, "Standard deviations within which AlignIns admits.", key="alignins_radius", gt=0
    )

    def aggregate(self, updates: Updates) -> Combined:
        rows, norms = updates.differences, row_norms(updates.differences)
        admitted, note = np.ones(len(rows), bool), "too few updates to compare; all were admitted"
        if len(rows) >= 3:
            start = updates.layout.flatten(updates.model).astype(np.float64)
            lengths = norms * np.sqrt(np.square(start).sum())
            cosines = inner_products(rows, start) * reciprocal(lengths)
            furthest = np.maximum(deviations(cosines), deviations(sign_agreement(rows)))
            admitted, note = furthest < self.radius, ""
        bound = float(np.median(norms[admitted] if admitted.sum() >= 3 else norms))
        return clipped_mean(updates, admitted, norms, bound, note)
