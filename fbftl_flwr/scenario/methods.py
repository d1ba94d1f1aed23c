"""The method that a scenario chooses for each stage."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from fbftl_flwr.methods import plugins
from fbftl_flwr.methods.catalogue import CATALOGUE, TOLD_ATTACKERS, Entry
from fbftl_flwr.methods.description import declared_settings
from fbftl_flwr.methods.stages import ATTACK, Stage
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.keys import flatten, nest
from fbftl_flwr.scenario.schema import Scenario


def chosen_entry(settings: Mapping[str, Any], stage: Stage) -> Entry | None:
    """None if the stage is off, or has a user's own class."""
    if stage.section == ATTACK.section and settings.get(ATTACK.key) == ATTACK.off:
        return None
    name = settings.get(stage.key, stage.off)
    named = [entry for entry in CATALOGUE[stage] if not stage.key or entry.about.name == name]
    switched = [entry for entry in named if settings.get(entry.about.switch)]
    return next(iter(switched or named), None)


def import_path(scenario: Scenario, stage: Stage) -> str | None:
    settings = flatten(scenario.model_dump())
    if entry := chosen_entry(settings, stage):
        return entry.path
    return name if plugins.is_import_path(name := settings.get(stage.key, "")) else None


def arguments(scenario: Scenario, stage: Stage) -> dict[str, Any]:
    """What the stage's class is called with."""
    settings = flatten(scenario.model_dump()) | {TOLD_ATTACKERS: scenario.assumed_attackers}
    if entry := chosen_entry(settings, stage):
        return {s.field: settings[s.key] for s in entry.settings if settings[s.key] is not None}
    start = f"{stage.options}."
    options = {k.removeprefix(start): v for k, v in settings.items() if k.startswith(start)}
    if (path := import_path(scenario, stage)) is None:
        return {}
    declared = declared_settings(plugins.load_object(path, stage.key))
    told = [s.name for s in declared if f"{stage.section}.{s.name}" == TOLD_ATTACKERS]
    is_class = isinstance(plugins.load_object(path, stage.key), type)
    return dict.fromkeys(told if is_class else (), scenario.assumed_attackers) | nest(options)


def create(scenario: Scenario, stage: Stage) -> Any:
    """None if the stage is off."""
    if (path := import_path(scenario, stage)) is None:
        return None
    if chosen_entry(flatten(scenario.model_dump()), stage) is None:
        return plugins.create(path, arguments(scenario, stage), stage)
    try:
        return pkgutil.resolve_name(path)(**arguments(scenario, stage))
    except InputError as error:
        raise InputError(f"{stage.key}: {error}") from error
