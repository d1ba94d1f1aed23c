"""The trimmed mean."""

from dataclasses import dataclass
from functools import partial

from fbftl_flwr.aggregators.base import Combined, ToldAttackers, Updates
from fbftl_flwr.aggregators.coordinates import average_window, middle
from fbftl_flwr.methods.description import About


@dataclass(frozen=True)
class TrimmedMean(ToldAttackers):
    """Drop the f largest and f smallest values of each coordinate (Yin et al. 2018)."""

    about = About(
        "trimmed-mean",
        "Drops each coordinate's f largest and f smallest.",
        source="Yin et al. 2018",
        assumes="n > 2f.",
    )

    def aggregate(self, updates: Updates) -> Combined:
        self.require_enough(updates)
        keep = len(updates) - 2 * self.attackers
        return average_window(updates.differences, partial(middle, keep=keep))
