"""Aggregation rules, in NumPy alone."""

from fbftl_flwr.aggregators.averages import Clip, Mean, Rfa, Rlr
from fbftl_flwr.aggregators.base import Aggregator, Combined, Layout, Updates
from fbftl_flwr.aggregators.coordinates import AroundMedian, Median, TrimmedMean
from fbftl_flwr.aggregators.flame import Flame
from fbftl_flwr.aggregators.fltrust import FLTrust
from fbftl_flwr.aggregators.foolsgold import FoolsGold
from fbftl_flwr.aggregators.krum import Bulyan, Krum, MultiKrum

__all__ = [
    "Aggregator",
    "AroundMedian",
    "Bulyan",
    "Clip",
    "Combined",
    "FLTrust",
    "Flame",
    "FoolsGold",
    "Krum",
    "Layout",
    "Mean",
    "Median",
    "MultiKrum",
    "Rfa",
    "Rlr",
    "TrimmedMean",
    "Updates",
]
