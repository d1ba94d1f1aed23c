"""Scenarios: validated without importing torch or Flower."""

from fbftl_flwr.scenario.loading import load_scenario
from fbftl_flwr.scenario.schema import Scenario

__all__ = ["Scenario", "load_scenario"]
