"""Settings that are each valid but cannot go together."""

import re
from collections.abc import Iterator
from pathlib import Path

from fbftl_flwr.methods.plugins import is_import_path
from fbftl_flwr.scenario import methods
from fbftl_flwr.scenario.schema import Scenario, suggest

PATH_ENDINGS = (".csv", ".tsv", ".npz", ".parquet", ".zip", ".gz", ".xz", "/train", "/images")


def conflicts(scenario: Scenario) -> Iterator[str]:
    yield from _counts(scenario)
    yield from _attack(scenario)
    yield from _public_data(scenario)
    yield from _model(scenario)
    yield from _options(scenario)


def missing_paths(scenario: Scenario) -> Iterator[str]:
    sources = {"data.source": scenario.data.source, "data.public": scenario.data.public}
    yield from filter(None, (missing_source(key, source) for key, source in sources.items()))
    weights = scenario.model.resolved_weights
    if is_weights_path(weights) and not Path(weights).is_file():
        yield f"model.weights: there is no file {weights}"


def missing_source(key: str, source: str | None) -> str | None:
    if source is None or source in methods.DATA_SETS or is_hub_id(source) or Path(source).exists():
        return None
    hint = suggest(Path(source).name.lower(), methods.DATA_SETS)
    return f"{key}: {source} does not exist; for a named data set, {hint}"


def is_hub_id(source: str) -> bool:
    is_file = source.lower().endswith(PATH_ENDINGS)
    return not is_file and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?", source) is not None


def is_weights_path(weights: str) -> bool:
    return weights not in ("none", "default") and not weights.startswith("hf:")


def _counts(scenario: Scenario) -> Iterator[str]:
    clients, rule = scenario.clients, scenario.defense.aggregator
    if clients.attackers > clients.count:
        yield f"clients.attackers: {clients.attackers} is more than clients.count, {clients.count}"
    if (clients.min_replies or 0) > clients.sampled:
        yield f"clients.min_replies: only {clients.sampled} clients are sampled in a round"
    if scenario.told_attackers is not None or rule == "rlr":
        # Imported here, since NumPy would be a third of the time that a rejection takes.
        from fbftl_flwr.aggregators.base import minimum_updates
        from fbftl_flwr.scenario.aggregation import builtin_aggregator

        needed = minimum_updates(builtin_aggregator(scenario))
        if needed > clients.sampled:
            told = scenario.told_attackers
            against = "" if told is None else f" against {told} attackers"
            options = ", ".join(methods.AGGREGATORS[rule].options)
            yield (
                f"defense.aggregator: {rule} needs {needed} clients a round{against}, but there "
                f"are {clients.sampled}; change clients.count, clients.attackers or {options}"
            )


def _attack(scenario: Scenario) -> Iterator[str]:
    attack = scenario.attack
    if attack.name == "none":
        return
    if attack.source == attack.target:
        yield "attack.source: it must differ from attack.target"
    if attack.adaptive:
        yield from _adaptive(scenario)
    if attack.start > scenario.rounds:
        yield f"attack.start: {attack.start} is after the last round, {scenario.rounds}"
    if attack.stop is not None and attack.stop < attack.start:
        yield "attack.stop: it is before attack.start"
    if attack.owns == "data" and (attack.scale != 1 or attack.neurotoxin is not None):
        yield "attack.owns: attack.scale and attack.neurotoxin need an attacker who owns its client"


def _adaptive(scenario: Scenario) -> Iterator[str]:
    attack = scenario.attack
    if attack.name != "fb-ftl":
        yield f"attack.adaptive: it searches fb-ftl's masks, and {attack.name} has none"
    for key in ("steps", "step_size", "matching", "variant", "placement"):
        if getattr(attack, key) != type(attack).model_fields[key].default:
            yield (
                f"attack.{key}: the adaptive attacker does not use it; its settings are "
                "attack.tau, attack.adaptive_steps and attack.restarts"
            )


def _public_data(scenario: Scenario) -> Iterator[str]:
    data, defense = scenario.data, scenario.defense
    if data.public and data.public_from_test:
        yield "data.public_from_test: it cannot be combined with data.public"
    if scenario.erases and not defense.detector_steps:
        yield "defense.detector_steps: defense.inference=erase needs a trained detector"
    if scenario.pretrain.epochs:
        return
    needs = {
        f"defense.pretraining={defense.pretraining}": defense.pretraining != "none",
        f"defense.filter={defense.filter}": defense.filter in ("confidence", "calibrated"),
        "defense.inference=erase": scenario.erases,
        "attack.name=fb-ftl": scenario.attack.name == "fb-ftl",
        "defense.aggregator=fltrust": defense.aggregator == "fltrust"
        and not (data.public or data.public_from_test),
    }
    for method in (method for method, chosen in needs.items() if chosen):
        yield f"pretrain.epochs: 0 leaves no pre-trained model or public data for {method}"


def _model(scenario: Scenario) -> Iterator[str]:
    model = scenario.model
    if model.name in methods.MODELS and model.weights == "default":
        yield f"model.weights: the built-in {model.name} has no published weights"
    if model.resolved_weights != "none" and scenario.defense.pretraining != "none":
        yield "defense.pretraining: there is no pre-training when model.weights are given"
    for key, values in (("model.mean", model.mean), ("model.std", model.std)):
        if values is not None and len(values) not in (1, 3):
            yield f"{key}: give one value, or one for each of three channels"


def _options(scenario: Scenario) -> Iterator[str]:
    defense = scenario.defense
    for key, name, options in (
        ("attack.options", scenario.attack.name, scenario.attack.options),
        ("defense.aggregator_options", defense.aggregator, defense.aggregator_options),
        ("defense.filter_options", defense.filter, defense.filter_options),
    ):
        if options and not is_import_path(name):
            yield f"{key}: these are for your own classes; `fbftl list` shows the keys for {name}"
