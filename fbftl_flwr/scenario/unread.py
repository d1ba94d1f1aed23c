"""Settings that nothing reads, given the scenario's other settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from fbftl_flwr.methods.catalogue import CATALOGUE, TOLD_ATTACKERS
from fbftl_flwr.methods.stages import (
    AGGREGATOR,
    ATTACK,
    CHOSEN,
    ENSEMBLE,
    FILTER,
    INFERENCE,
    PREAGGREGATION,
    STAGES,
    TAMPERING,
    UPDATE_ATTACK,
)
from fbftl_flwr.scenario.app_section import DECIDED_BY_THE_APP, READ_BY_THE_SERVER, READ_WITH_AN_APP
from fbftl_flwr.scenario.heads import CLOSED_FORM, training_of
from fbftl_flwr.scenario.keys import FIELDS, OPERATIONAL, flatten
from fbftl_flwr.scenario.methods import chosen, has_own_class
from fbftl_flwr.scenario.schema import Scenario, default_attackers, resolved_weights

FITTING = ("pretrain.learning_rate", "pretrain.batch_size")
METHOD_KEYS = {key for entries in CATALOGUE.values() for entry in entries for key in entry.keys}


def unread_keys(settings: Mapping[str, Any]) -> set[str]:
    """Of flat settings, such as a stored result's; whether or not they have their defaults."""
    read = set(_read_by_methods(settings))
    prefixes = [f"{s.options}." for s in CHOSEN if not has_own_class(settings, s)]
    unread = (METHOD_KEYS - read) | set(_unread_by_the_audit(settings, told=TOLD_ATTACKERS in read))
    return {key for key in settings if key in unread or key.startswith(tuple(prefixes))}


def ignored_settings(scenario: Scenario, *, trained_head: bool = False) -> list[str]:
    """The keys that were changed from their defaults, to no effect.

    `trained_head` is known only once the weights are read; such a head is not fitted again.
    """
    given, effective = flatten(scenario.model_dump(mode="json")), settings_of(scenario)
    if trained_head:
        effective |= {key: FIELDS[key].default for key in FITTING}
    return [key for key in given if key not in OPERATIONAL and given[key] != effective.get(key)]


def settings_of(scenario: Scenario, *prefixes: str) -> dict[str, Any]:
    """The settings that decide the result, or those of them that start with a prefix.

    A key that nothing reads has its default, so that it tells no two scenarios apart.
    """
    flat = flatten(scenario.model_dump(mode="json"))
    for key in unread_keys(flat):
        if key == "clients.attackers":
            flat[key] = default_attackers(scenario.clients.count)
        elif key in FIELDS:
            flat[key] = [] if FIELDS[key].default == () else FIELDS[key].default
        else:
            del flat[key]
    return {k: v for k, v in flat.items() if k.startswith(prefixes or "") and k not in OPERATIONAL}


def _read_by_methods(settings: Mapping[str, Any]) -> Iterator[str]:
    for stage in STAGES:
        for entry in filter(None, (choice.entry for choice in chosen(settings, stage))):
            yield entry.about.switch
            for own in entry.settings:
                if all(settings.get(key) in values for key, values in own.only_with.items()):
                    yield own.key
    if has_own_class(settings, AGGREGATOR) or has_own_class(settings, PREAGGREGATION):
        yield TOLD_ATTACKERS  # Its class may ask for it.
    if chosen(settings, ENSEMBLE):
        yield TOLD_ATTACKERS


def _unread_by_the_audit(settings: Mapping[str, Any], *, told: bool) -> Iterator[str]:
    get = settings.get
    if get("app.model"):
        trains = any(not own.entry or own.entry.about.needs for own in chosen(settings, AGGREGATOR))
        read = READ_WITH_AN_APP + READ_BY_THE_SERVER * trains
        yield from (key for key in FIELDS if key.startswith(DECIDED_BY_THE_APP) and key not in read)
    else:
        yield from ("app.model", "app.test", "app.tokenizer")
    own_public = get("data.public") or get("data.public_from_test")
    for choice in chosen(settings, ATTACK):
        yield from choice.entry.about.ignores if choice.entry else ()
    if get("model.lora_rank"):
        yield "model.frozen"
    else:
        yield from ("model.lora_factors", "model.lora_scale")
    if get("data.partition") != "dirichlet":
        yield "data.alpha"
    if get("data.partition") != "natural":
        yield "data.client_column"
    if own_public or not get("pretrain.epochs"):
        yield "data.public_share"
    if not own_public and not get("pretrain.epochs"):
        yield from ("data.public_lacks", "clients.coral")
    if not get("pretrain.epochs"):
        yield from FITTING
    weights = resolved_weights(get("model.name", ""), get("model.weights"))
    if not get("pretrain.epochs") or weights != "none":
        yield from ("pretrain.shift", "pretrain.flip")
    if training_of(settings) == CLOSED_FORM:
        yield from ("clients.epochs", "clients.momentum", "clients.coral")
        if not chosen(settings, UPDATE_ATTACK):  # One may reckon with it.
            yield "clients.learning_rate"
    if get("rounds") == 0:
        unused = {
            key
            for stage in (TAMPERING, UPDATE_ATTACK, FILTER, PREAGGREGATION, AGGREGATOR)
            for entry in CATALOGUE[stage]
            for key in entry.keys
        }
        if get(INFERENCE.key) != INFERENCE.off:  # It may share settings with the filter.
            unused -= {key for entry in CATALOGUE[INFERENCE] for key in entry.keys}
        yield from (
            *unused,
            *(UPDATE_ATTACK.key, "attack.knowledge", PREAGGREGATION.key, AGGREGATOR.key),
            *(key for key in FIELDS if key.startswith("clients.") and key != "clients.count"),
        )
        yield from ("attack.poison_rate", "attack.owns", "attack.start", "attack.stop")
    if get(ATTACK.key) == ATTACK.off:
        yield from ("attack.target", "attack.source", "attack.poison_rate", "attack.owns")
        yield from ("evaluation.triggered", "evaluation.lpips")
    if not chosen(settings, UPDATE_ATTACK):
        yield "attack.knowledge"
    if not chosen(settings, UPDATE_ATTACK) and get(ATTACK.key) == ATTACK.off:
        yield from ("attack.start", "attack.stop")
        if not told or get(TOLD_ATTACKERS) is not None:
            yield "clients.attackers"
