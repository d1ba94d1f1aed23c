"""Settings that are each valid but cannot go together."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from fbftl_flwr.methods.catalogue import CATALOGUE, TOLD_ATTACKERS
from fbftl_flwr.methods.plugins import HF_PREFIX
from fbftl_flwr.methods.stages import (
    AGGREGATOR,
    ATTACK,
    CHOSEN,
    PRETRAINING,
    TAMPERING,
    UPDATE_ATTACK,
    Stage,
)
from fbftl_flwr.scenario.choices import DATA_SETS, MODELS
from fbftl_flwr.scenario.heads import head_conflicts
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.scenario.methods import chosen_entry, create
from fbftl_flwr.scenario.schema import Scenario, suggest

PATH_ENDINGS = (
    ".csv",
    ".tsv",
    ".jsonl",
    ".npz",
    ".parquet",
    ".zip",
    ".gz",
    ".xz",
    "/train",
    "/images",
)


def conflicts(scenario: Scenario) -> Iterator[str]:
    yield from _counts(scenario)
    yield from _attack(scenario)
    yield from _public_data(scenario)
    yield from _model(scenario)
    yield from _methods(scenario)
    yield from head_conflicts(scenario)


def missing_paths(scenario: Scenario) -> Iterator[str]:
    sources = {"data.source": scenario.data.source, "data.public": scenario.data.public}
    yield from filter(None, (missing_source(key, source) for key, source in sources.items()))
    weights = scenario.model.resolved_weights
    if is_weights_path(weights) and not Path(weights).is_file():
        yield f"model.weights: there is no file {weights}"


def missing_source(key: str, source: str | None) -> str | None:
    if source is None or source in DATA_SETS or is_hub_id(source) or Path(source).exists():
        return None
    hint = suggest(Path(source).name.lower(), DATA_SETS)
    return f"{key}: {source} does not exist; for a named data set, {hint}"


def is_hub_id(source: str) -> bool:
    is_file = source.lower().endswith(PATH_ENDINGS)
    return not is_file and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?", source) is not None


def is_weights_path(weights: str) -> bool:
    return weights not in ("none", "default") and not weights.startswith(HF_PREFIX)


def _counts(scenario: Scenario) -> Iterator[str]:
    clients = scenario.clients
    if clients.attackers > clients.count:
        yield f"clients.attackers: {clients.attackers} is more than clients.count, {clients.count}"
    if (clients.min_replies or 0) > clients.sampled:
        yield f"clients.min_replies: only {clients.sampled} clients are sampled in a round"


def too_few_clients(scenario: Scenario, rule: object) -> Iterator[str]:
    sampled, needed = scenario.clients.sampled, getattr(rule, "minimum", 1)
    if needed > sampled:
        entry = chosen_entry(flatten(scenario.model_dump()), AGGREGATOR)
        keys = entry.keys if entry else [AGGREGATOR.options]
        against = f" against {scenario.assumed_attackers} attackers" * (TOLD_ATTACKERS in keys)
        name = " after ".join(
            [entry.about.name if entry else "it", *scenario.defense.preaggregation]
        )
        yield (
            f"defense.aggregator: {name} needs {needed} clients a "
            f"round{against}, but there are {sampled}; change "
            + ", ".join(["clients.count", "clients.attackers", *keys])
        )


def unmet_needs(scenario: Scenario, stage: Stage, needs: Collection[str]) -> Iterator[str]:
    own_public = scenario.data.public or scenario.data.public_from_test
    if needs and not scenario.pretrain.epochs and ("pretrained" in needs or not own_public):
        method = f"{stage.key}={flatten(scenario.model_dump())[stage.key]}"
        yield f"pretrain.epochs: 0 leaves no pre-trained model or public data for {method}"


def _attack(scenario: Scenario) -> Iterator[str]:
    attack = scenario.attack
    if not scenario.has_attack:
        return
    if attack.update != UPDATE_ATTACK.off and attack.owns == "data":
        yield "attack.owns: attack.update needs attackers who own their clients"
    if attack.source == attack.target and attack.name != ATTACK.off:
        yield "attack.source: it must differ from attack.target"
    if attack.start > scenario.rounds > 0:
        yield f"attack.start: {attack.start} is after the last round, {scenario.rounds}"
    if attack.stop is not None and attack.stop < attack.start:
        yield "attack.stop: it is before attack.start"


def _public_data(scenario: Scenario) -> Iterator[str]:
    if scenario.data.public and scenario.data.public_from_test:
        yield "data.public_from_test: it cannot be combined with data.public"
    if not scenario.pretrain.epochs and scenario.defense.pretraining != PRETRAINING.off:
        yield "defense.pretraining: there is no pre-training when pretrain.epochs is 0"


def _model(scenario: Scenario) -> Iterator[str]:
    model = scenario.model
    if model.name in MODELS and model.weights == "default":
        yield f"model.weights: the built-in {model.name} has no published weights"
    if model.resolved_weights != "none" and scenario.defense.pretraining != PRETRAINING.off:
        yield "defense.pretraining: there is no pre-training when model.weights are given"
    if model.lora_rank and model.resolved_weights == "none":
        yield "model.lora_rank: adapters need a model with weights; set model.weights"
    if model.lora_rank and model.frozen is False:
        yield "model.frozen: adapters leave the backbone frozen; remove it or model.lora_rank"
    for key, values in (("model.mean", model.mean), ("model.std", model.std)):
        if values is not None and len(values) not in (1, 3):
            yield f"{key}: give one value, or one for each of three channels"


def _methods(scenario: Scenario) -> Iterator[str]:
    settings = flatten(scenario.model_dump())
    for stage in CHOSEN:
        entry = chosen_entry(settings, stage)
        yield from unmet_needs(scenario, stage, entry.about.needs if entry else ())
        for other_stage in CHOSEN:
            key, off = other_stage.key, other_stage.off
            if entry and key in entry.about.excludes and settings[key] != off:
                yield f"{key}: {entry.about.name} would undo {settings[key]}; set it to {off}"
        # Unlike other unread keys, a switch is refused: the result would pass for its method's.
        for other in CATALOGUE[stage] if settings[stage.key] != stage.off else ():
            if settings.get(switch := other.about.switch) and other != entry:
                yield f"{switch}: only {other.about.name} has it, not {settings[stage.key]}"
    # Only a rule with settings is made here, since NumPy would double the time of a rejection.
    if (entry := chosen_entry(settings, AGGREGATOR)) and entry.settings:
        yield from too_few_clients(scenario, create(scenario, AGGREGATOR))
    if scenario.attack.owns == "data" and (entry := chosen_entry(settings, TAMPERING)):
        for own in entry.settings:
            if settings[own.key] != own.default:
                yield f"attack.owns: {own.key} needs an attacker who owns its client"
