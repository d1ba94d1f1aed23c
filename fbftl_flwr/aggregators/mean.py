"""The weighted mean."""

from dataclasses import dataclass
from typing import ClassVar

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.linalg import normalised, weighted_sum
from fbftl_flwr.methods.description import About, Method


@dataclass(frozen=True)
class Mean(Method):
    """FedAvg (McMahan et al. 2017)."""

    about = About(
        "mean",
        "FedAvg, weighted by example counts.",
        source="McMahan et al. 2017",
        assumes="No defence.",
    )

    needs_start: ClassVar[bool] = False

    def aggregate(self, updates: Updates) -> Combined:
        shares = normalised(updates.counts)
        return Combined(weighted_sum(updates.differences, shares), shares)
