"""Defences that act on images: in pre-training, on clients, after training and at inference."""

from fbftl_flwr.defenses.base import SampleFilter
from fbftl_flwr.defenses.calibrated import CalibratedFilter
from fbftl_flwr.defenses.confidence import ConfidenceFilter
from fbftl_flwr.defenses.detector.network import Detector
from fbftl_flwr.defenses.detector.training import train_detector
from fbftl_flwr.defenses.erase import Guarded
from fbftl_flwr.defenses.fine_prune import FinePrune
from fbftl_flwr.defenses.fine_tune import FineTune
from fbftl_flwr.defenses.plain import Inputs
from fbftl_flwr.defenses.robust import harden

__all__ = [
    "CalibratedFilter",
    "ConfidenceFilter",
    "Detector",
    "FinePrune",
    "FineTune",
    "Guarded",
    "Inputs",
    "SampleFilter",
    "harden",
    "train_detector",
]
