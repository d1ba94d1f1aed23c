"""Aggregation rules, in NumPy alone."""

from fbftl_flwr.aggregators.around_median import AroundMedian
from fbftl_flwr.aggregators.base import Aggregator, Combined, Layout, Updates
from fbftl_flwr.aggregators.bulyan import Bulyan
from fbftl_flwr.aggregators.clip import Clip
from fbftl_flwr.aggregators.flame import Flame
from fbftl_flwr.aggregators.fltrust import FLTrust
from fbftl_flwr.aggregators.foolsgold import FoolsGold
from fbftl_flwr.aggregators.krum import Krum
from fbftl_flwr.aggregators.mean import Mean
from fbftl_flwr.aggregators.median import Median
from fbftl_flwr.aggregators.multi_krum import MultiKrum
from fbftl_flwr.aggregators.rfa import Rfa
from fbftl_flwr.aggregators.rlr import Rlr
from fbftl_flwr.aggregators.trimmed_mean import TrimmedMean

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
