"""Defences that act on data: in pre-training, and on a client's samples."""

from fbftl_flwr.defenses.filters import ConfidenceFilter, SampleFilter

__all__ = ["ConfidenceFilter", "SampleFilter"]
