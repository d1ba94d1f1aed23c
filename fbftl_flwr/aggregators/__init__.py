"""Aggregation rules, in NumPy alone."""

from fbftl_flwr.aggregators.alignins import AlignIns
from fbftl_flwr.aggregators.arc import Arc
from fbftl_flwr.aggregators.around_median import AroundMedian
from fbftl_flwr.aggregators.base import Aggregator, Combined, Layout, Updates
from fbftl_flwr.aggregators.bucketing import Bucketing
from fbftl_flwr.aggregators.bulyan import Bulyan
from fbftl_flwr.aggregators.centered_clip import CenteredClip
from fbftl_flwr.aggregators.clip import Clip
from fbftl_flwr.aggregators.deepsight import DeepSight
from fbftl_flwr.aggregators.dnc import Dnc
from fbftl_flwr.aggregators.flame import Flame
from fbftl_flwr.aggregators.flare import Flare
from fbftl_flwr.aggregators.fldetector import FLDetector
from fbftl_flwr.aggregators.fltrust import FLTrust
from fbftl_flwr.aggregators.foolsgold import FoolsGold
from fbftl_flwr.aggregators.krum import Krum
from fbftl_flwr.aggregators.mean import Mean
from fbftl_flwr.aggregators.median import Median
from fbftl_flwr.aggregators.multi_krum import MultiKrum
from fbftl_flwr.aggregators.nnm import Nnm
from fbftl_flwr.aggregators.preaggregated import Mixed, Preaggregated, Preaggregator
from fbftl_flwr.aggregators.rfa import Rfa
from fbftl_flwr.aggregators.rlr import Rlr
from fbftl_flwr.aggregators.signguard import SignGuard
from fbftl_flwr.aggregators.trimmed_mean import TrimmedMean

__all__ = [
    "Aggregator",
    "AlignIns",
    "Arc",
    "AroundMedian",
    "Bucketing",
    "Bulyan",
    "CenteredClip",
    "Clip",
    "Combined",
    "DeepSight",
    "Dnc",
    "FLDetector",
    "FLTrust",
    "Flame",
    "Flare",
    "FoolsGold",
    "Krum",
    "Layout",
    "Mean",
    "Median",
    "Mixed",
    "MultiKrum",
    "Nnm",
    "Preaggregated",
    "Preaggregator",
    "Rfa",
    "Rlr",
    "SignGuard",
    "TrimmedMean",
    "Updates",
]
