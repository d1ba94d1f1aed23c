"""Centred clipping."""

from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.linalg import clip_factors, row_norms, shares_of, weighted_sum
from fbftl_flwr.methods.description import About, Method, setting


@dataclass(frozen=True)
class CenteredClip(Method):
    """From the last round's step v, move by the mean of the u - v, each clipped to a radius
    (Karimireddy et al. 2021).

    No fixed radius suits every model, so the default is the median distance from v.
    """

    about = About(
        "centered-clip",
        "Clips each update's distance from the last round's step.",
        source="Karimireddy et al. 2021",
        assumes="Attackers are a minority.",
    )

    radius: float | None = setting(
        None, "Centred clipping's radius. Default: the median distance.", key="clip_radius", gt=0
    )
    iterations: int = setting(
        1, "Times that centred clipping moves its centre in a round.", key="clip_iterations", ge=1
    )

    def aggregate(self, updates: Updates) -> Combined:
        rows = updates.differences
        centre = updates.state.get("centre")
        if centre is None or len(centre) != rows.width:
            centre = np.zeros(rows.width, rows.dtype)
        for _ in range(self.iterations):
            distances = row_norms(rows, centre)
            radius = float(np.median(distances)) if self.radius is None else self.radius
            weights = clip_factors(distances, radius) / len(rows)
            centre = float(1 - weights.sum()) * centre + weighted_sum(rows, weights)
        return Combined(centre, shares_of(weights, distances), state={"centre": centre.copy()})
