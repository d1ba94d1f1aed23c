"""The settings that a deployed client must share with its server.

A client never takes settings from the server, so the server checks them instead: otherwise its
result would describe a scenario that was not run.
"""

from typing import Any

from pydantic import BaseModel

from fbftl_flwr.plugins import is_import_path
from fbftl_flwr.scenario.keys import settings_of
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.result import Role

TRAINING = (
    *("model.name", "model.frozen", "model.head_layers", "model.input_size"),
    *("model.mean", "model.std", "clients.epochs", "clients.batch_size"),
    *("clients.learning_rate", "clients.momentum", "clients.coral"),
    *("data.size", "defense.filter", "defense.confidence"),
)
SPLIT = (
    *("seed", "pretrain.seed", "pretrain.epochs", "clients.count", "evaluation.holdout"),
    *("data.limit", "data.public", "data.partition", "data.alpha"),
)


class Greeting(BaseModel):
    """What a deployed client says of itself. Nothing in it can be verified."""

    partition: int | None
    role: Role = "honest"
    own_data: bool = False
    settings: dict[str, Any] = {}
    attack: dict[str, Any] = {}
    problem: str = ""


def shared_settings(scenario: Scenario, *, own_data: bool) -> dict[str, Any]:
    """A client that takes a partition of the server's data set must also split it alike."""
    settings = settings_of(scenario, *TRAINING, *(() if own_data else SPLIT))
    if settings.get("data.public"):
        settings["data.public"] = "PATH"
    return _without_locations(settings)


def attack_settings(scenario: Scenario) -> dict[str, Any]:
    return _without_locations(settings_of(scenario, "attack."))


def _without_locations(settings: dict[str, Any]) -> dict[str, Any]:
    """A plug-in's file lies somewhere else on each host, and where is not the server's business."""
    return {
        key: f"FILE:{value.rpartition(':')[2]}" if is_import_path(str(value)) else value
        for key, value in settings.items()
    }
