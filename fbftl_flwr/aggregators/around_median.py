"""The mean around the median."""

from dataclasses import dataclass
from functools import partial

from fbftl_flwr.aggregators.base import Combined, ToldAttackers, Updates
from fbftl_flwr.aggregators.coordinates import around_median, average_window
from fbftl_flwr.methods.description import About


@dataclass(frozen=True)
class AroundMedian(ToldAttackers):
    """Average the n - f values nearest each coordinate's median: FB-FTL's "trimmed mean"."""

    about = About(
        "around-median",
        "Averages the n - f values nearest the median.",
        source="FB-FTL, section 5.1",
        assumes="n > 2f.",
    )

    def aggregate(self, updates: Updates) -> Combined:
        self.require_enough(updates)
        keep = len(updates) - self.attackers
        return average_window(updates.differences, partial(around_median, keep=keep))
