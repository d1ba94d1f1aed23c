"""Norm clipping."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.linalg import (
    clip_factors,
    normalised,
    row_norms,
    shares_of,
    weighted_sum,
)
from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.methods.description import About, Method, setting


def clipped_mean(
    updates: Updates, admitted: NDArray[np.bool_], norms: Floats, bound: float, note: str = ""
) -> Combined:
    """The unweighted mean of the admitted updates, each clipped to `bound`."""
    weights = normalised(admitted.astype(float)) * clip_factors(norms, bound)
    note = note if admitted.any() else "no update was admitted; the model is unchanged"
    return Combined(weighted_sum(updates.differences, weights), shares_of(weights, norms), note)


@dataclass(frozen=True)
class Clip(Method):
    """Mean of u / max(1, |u| / norm), plus N(0, noise²) once (Sun et al. 2019).

    No fixed norm suits every model, so the default is the round's median.
    """

    about = About(
        "clip",
        "Clips each update's norm; may add noise.",
        source="Sun et al. 2019",
        assumes="The attack needs large updates.",
    )

    norm: float | None = setting(
        None, "The clipping bound. Default: the median norm.", key="clip_norm", gt=0
    )
    noise: float = setting(0.0, "The noise's standard deviation.", ge=0)

    def aggregate(self, updates: Updates) -> Combined:
        norms = row_norms(updates.differences)
        bound = float(np.median(norms)) if self.norm is None else self.norm
        weights = normalised(updates.counts) * clip_factors(norms, bound)
        update = weighted_sum(updates.differences, weights)
        if self.noise:
            update += updates.rng.normal(0, self.noise, len(update))
        return Combined(update, shares_of(weights, norms))
