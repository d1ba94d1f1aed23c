"""The methods that a scenario chooses for each stage."""

import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from fbftl_flwr.methods import plugins
from fbftl_flwr.methods.catalogue import CATALOGUE, TOLD_ATTACKERS, Entry
from fbftl_flwr.methods.description import declared_settings
from fbftl_flwr.methods.stages import ATTACK, TAMPERING, Stage
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.keys import flatten, nest
from fbftl_flwr.scenario.schema import Scenario


class Choice(NamedTuple):
    stage: Stage
    path: str  # As in package.module:Name.
    entry: Entry | None  # None for a user's own class.

    def arguments(self, scenario: Scenario) -> dict[str, Any]:
        """What the class is called with."""
        stage, entry, told = self.stage, self.entry, scenario.assumed_attackers
        settings = flatten(scenario.model_dump()) | {TOLD_ATTACKERS: told}
        if entry:
            return {s.field: settings[s.key] for s in entry.settings if settings[s.key] is not None}
        start = f"{stage.options}."
        options = {k.removeprefix(start): v for k, v in settings.items() if k.startswith(start)}
        named = plugins.load_object(self.path, stage.key)
        declared = declared_settings(named) if isinstance(named, type) else []
        asked = [s.name for s in declared if f"{stage.section}.{s.name}" == TOLD_ATTACKERS]
        return dict.fromkeys(asked, told) | nest(options)

    def create(self, scenario: Scenario) -> Any:
        if self.entry is None:
            return plugins.create(self.path, self.arguments(scenario), self.stage)
        try:
            return pkgutil.resolve_name(self.path)(**self.arguments(scenario))
        except InputError as error:
            raise InputError(f"{self.stage.key}: {error}") from error


def chosen_names(settings: Mapping[str, Any], stage: Stage) -> list[str]:
    value = settings.get(stage.key, stage.off)
    return list(value) if isinstance(value, list | tuple) else [value]


def chosen(settings: Mapping[str, Any], stage: Stage) -> list[Choice]:
    """Of flat settings. It is empty if the stage is off."""
    if stage is TAMPERING and settings.get(ATTACK.key) == ATTACK.off:
        return []
    choices = []
    for name in chosen_names(settings, stage):
        named = [entry for entry in CATALOGUE[stage] if not stage.key or entry.about.name == name]
        if entries := [entry for entry in named if settings.get(entry.about.switch)] or named:
            choices.append(Choice(stage, entries[0].path, entries[0]))
        elif plugins.is_import_path(name):
            choices.append(Choice(stage, name, None))
    return choices


def chosen_entry(settings: Mapping[str, Any], stage: Stage) -> Entry | None:
    """None if the stage is off, or has a user's own class."""
    return next((choice.entry for choice in chosen(settings, stage)), None)


def has_own_class(settings: Mapping[str, Any], stage: Stage) -> bool:
    return any(choice.entry is None for choice in chosen(settings, stage))


def create_all(scenario: Scenario, stage: Stage) -> list[Any]:
    return [choice.create(scenario) for choice in chosen(flatten(scenario.model_dump()), stage)]


def create(scenario: Scenario, stage: Stage) -> Any:
    """None if the stage is off."""
    return next(iter(create_all(scenario, stage)), None)
