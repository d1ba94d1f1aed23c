"""How clients train their heads, and what cannot go with a closed form or with a vote."""

from collections.abc import Iterator, Mapping
from typing import Any

from fbftl_flwr.methods.stages import (
    AGGREGATOR,
    ATTACK,
    ENSEMBLE,
    PREAGGREGATION,
    REPAIR,
    UPDATE_ATTACK,
)
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.scenario.methods import chosen
from fbftl_flwr.scenario.schema import Scenario

TRAINING = "clients.training"
CLOSED_FORM = "closed-form"
USE_SGD = f"set {TRAINING}=sgd"


def training_of(settings: Mapping[str, Any]) -> str:
    """Of flat settings, with `auto` resolved. No attack has a say in it."""
    if (asked := str(settings.get(TRAINING, "auto"))) != "auto":
        return asked
    return CLOSED_FORM if chosen(settings, ENSEMBLE) and not _needing_sgd(settings) else "sgd"


def is_closed_form(scenario: Scenario) -> bool:
    return training_of(flatten(scenario.model_dump())) == CLOSED_FORM


def head_conflicts(scenario: Scenario) -> Iterator[str]:
    settings = flatten(scenario.model_dump())
    if votes := bool(chosen(settings, ENSEMBLE)):
        if chosen(settings, REPAIR):
            yield f"{REPAIR.key}: it repairs one head, and cannot go with {ENSEMBLE.key}"
        if not scenario.rounds:
            yield f"rounds: with 0, {ENSEMBLE.key} has no heads to vote"
    if scenario.model.lora_rank and (votes or training_of(settings) == CLOSED_FORM):
        key = ENSEMBLE.key if votes else TRAINING
        yield f"{key}: it needs clients that train only a head, so remove model.lora_rank"
    if training_of(settings) == CLOSED_FORM:
        keys = _needing_sgd(settings)
        keys += ["attack.neurotoxin"] * bool(
            chosen(settings, ATTACK) and settings["attack.neurotoxin"]
        )
        keys += [UPDATE_ATTACK.key] * bool(chosen(settings, UPDATE_ATTACK) and not votes)
        for key in keys:
            yield f"{key}: it needs weights that clients train, not a closed form; {USE_SGD}"


def _needing_sgd(settings: Mapping[str, Any]) -> list[str]:
    """A closed form keeps nothing of earlier rounds, so it would forget clients not sampled."""
    needs = {
        AGGREGATOR.key: settings[AGGREGATOR.key] != AGGREGATOR.off,
        PREAGGREGATION.key: bool(settings[PREAGGREGATION.key]),
        "clients.fraction": settings["clients.fraction"] < 1,
    }
    return [key for key, needed in needs.items() if needed]
