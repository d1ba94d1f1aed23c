"""Strategies for any Flower app. Importing them does not import torch."""

from fbftl_flwr.strategies import around_legacy, around_messages  # noqa: F401  # Robust picks one.
from fbftl_flwr.strategies.around import Robust
from fbftl_flwr.strategies.frozen import FrozenBackbone
from fbftl_flwr.strategies.legacy import LegacyRobustFedAvg
from fbftl_flwr.strategies.pretraining import Pretraining
from fbftl_flwr.strategies.robust import RobustFedAvg
from fbftl_flwr.strategies.voting import VotingFedAvg

__all__ = [
    "FrozenBackbone",
    "LegacyRobustFedAvg",
    "Pretraining",
    "Robust",
    "RobustFedAvg",
    "VotingFedAvg",
]
