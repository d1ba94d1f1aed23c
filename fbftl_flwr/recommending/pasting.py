"""The lines that put a defence around an app's own strategy."""

from pathlib import PurePath

import numpy as np

from fbftl_flwr import aggregators
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.methods.stages import AGGREGATOR, PREAGGREGATION
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.scenario.methods import Choice, chosen
from fbftl_flwr.scenario.schema import Scenario


def lines_to_paste(scenario: Scenario) -> str:
    settings = flatten(scenario.model_dump())
    (rule,), steps = chosen(settings, AGGREGATOR), chosen(settings, PREAGGREGATION)
    imports = {"from fbftl_flwr.strategies import Robust", *map(_import, [rule, *steps])}
    arguments, notes = [_call(rule, scenario)], []
    if steps:
        imports.add("from fbftl_flwr.aggregators import Preaggregated")
        before = ", ".join(_call(step, scenario) for step in steps)
        arguments = [f"Preaggregated([{before}], {arguments[0]})"]
    if _asks_the_server(scenario):
        imports.add("from fbftl_flwr.training.module_server import ModuleServer")
        notes.append("# `network` is your model, and `public` a Dataset of clean samples.")
        arguments.append("server=ModuleServer(network, public)")
    wrapping = f"strategy = Robust(strategy, {', '.join(arguments)})"
    return "\n".join([*sorted(imports), "", *notes, wrapping])


def _import(choice: Choice) -> str:
    module, _, name = choice.path.rpartition(":")
    if choice.entry and hasattr(aggregators, name):
        module = aggregators.__name__
    return f"from {PurePath(module).stem if module.endswith('.py') else module} import {name}"


def _call(choice: Choice, scenario: Scenario) -> str:
    defaults = {own.field: own.default for own in choice.entry.settings} if choice.entry else {}
    given = choice.arguments(scenario).items()
    changed = [f"{name}={value!r}" for name, value in given if value != defaults.get(name)]
    return f"{choice.path.rpartition(':')[2]}({', '.join(changed)})"


def _asks_the_server(scenario: Scenario) -> bool:
    """A rule may want the server's network without needing its data, so only trying it tells."""
    rows = np.random.default_rng(0).normal(size=(scenario.clients.count, 8))
    try:
        Methods(scenario).aggregator.aggregate(aggregators.Updates.of(rows))
    except InputError:
        return True
    return False
