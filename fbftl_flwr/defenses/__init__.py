"""Defences that act on images: in pre-training, on a client's samples, and at inference."""

from fbftl_flwr.defenses.calibrated import CalibratedFilter
from fbftl_flwr.defenses.detection import train_detector
from fbftl_flwr.defenses.filters import ConfidenceFilter, SampleFilter
from fbftl_flwr.defenses.robust import harden
from fbftl_flwr.models.eraser import Detector, Guarded

__all__ = [
    "CalibratedFilter",
    "ConfidenceFilter",
    "Detector",
    "Guarded",
    "SampleFilter",
    "harden",
    "train_detector",
]
