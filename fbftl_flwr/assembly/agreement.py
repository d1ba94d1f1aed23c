"""The settings that a deployed client must share with its server.

A client never takes settings from the server, so the server checks them instead: otherwise its
result would describe a scenario that was not run.
"""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from fbftl_flwr.disk.hashing import digest_of
from fbftl_flwr.methods.plugins import is_import_path
from fbftl_flwr.methods.stages import FILTER
from fbftl_flwr.scenario.heads import training_of
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.scenario.methods import chosen_entry
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.scenario.unread import settings_of
from fbftl_flwr.store.result import Role

TRAINING = (
    *("model.name", "model.frozen", "model.head_layers", "model.input_size"),
    *("model.mean", "model.std", "clients.epochs", "clients.batch_size"),
    *("clients.learning_rate", "clients.momentum", "clients.coral"),
    *("model.lora_rank", "model.lora_factors", "model.lora_scale", "data.size", "defense.filter"),
)
SPLIT = (
    *("seed", "pretrain.seed", "pretrain.epochs", "clients.count", "evaluation.holdout"),
    *("data.limit", "data.public", "data.partition", "data.alpha", "data.calibration"),
)


class Greeting(BaseModel):
    """What a deployed client says of itself. Nothing in it can be verified."""

    partition: int | None
    role: Role = "honest"
    own_data: bool = False
    test_copies: NonNegativeInt = 0  # Of its own images.
    split_digest: str = ""  # Of the server's data, if it holds that.
    settings: dict[str, Any] = {}
    attack: dict[str, Any] = {}
    problem: str = ""


def shared_settings(scenario: Scenario, *, own_data: bool) -> dict[str, Any]:
    """A client that takes a partition of the server's data set must also split it alike."""
    entry = chosen_entry(flat := flatten(scenario.model_dump()), FILTER)
    settings = settings_of(
        scenario, *TRAINING, *(entry.keys if entry else ()), *(() if own_data else SPLIT)
    )
    settings = {"clients.training": training_of(flat)} | settings
    if settings.get("data.public"):
        settings["data.public"] = "PATH"
    return _without_locations(settings)


def attack_settings(scenario: Scenario) -> dict[str, Any]:
    return _without_locations(settings_of(scenario, "attack."))


def _without_locations(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: _without_location(key, value) for key, value in settings.items()}


def _without_location(key: str, value: Any) -> Any:
    """A plug-in's file lies somewhere else on each host, and where is not the server's business."""
    if is_import_path(str(value)):
        return f"FILE:{value.rpartition(':')[2]}"
    if key == "model.name" and Path(value).is_absolute():
        return "FOLDER"
    if "options." in key and {"/", "\\"} & set(json.dumps(value, ensure_ascii=False)):
        return f"PATH:{digest_of(value)[:12]}"  # It may be a path, and must still be compared.
    return value
