"""The median."""

from dataclasses import dataclass
from typing import ClassVar

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.coordinates import average_window, medians
from fbftl_flwr.methods.description import About, Method


@dataclass(frozen=True)
class Median(Method):
    """Coordinate-wise, with the two middle values averaged for an even count (Yin et al. 2018)."""

    about = About(
        "median",
        "Coordinate-wise median.",
        source="Yin et al. 2018",
        assumes="Attackers are a minority.",
    )

    needs_start: ClassVar[bool] = False

    def aggregate(self, updates: Updates) -> Combined:
        return average_window(updates.differences, medians)
