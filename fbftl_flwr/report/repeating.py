"""A run's settings as a scenario file and as a command."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

import tomli_w

from fbftl_flwr.scenario.keys import FIELDS, flatten, nest
from fbftl_flwr.scenario.loading import parse_overrides
from fbftl_flwr.scenario.schema import Scenario

# Their defaults depend on these other keys.
DEPENDENT = {"clients.attackers": "clients.count", "attack.name": "attack.update"}


def changed_settings(scenario: Mapping[str, Any]) -> dict[str, Any]:
    """The flat settings that give this stored scenario. An app decides its own rounds."""
    given, defaults = flatten(scenario), flatten(Scenario().model_dump(mode="json"))
    changed = {key for key, value in given.items() if value not in (None, defaults.get(key))}
    changed |= {key for key, other in DEPENDENT.items() if other in changed}
    changed -= {"rounds"} if given.get("app.model") else set()
    return {key: value for key, value in given.items() if key in changed}


def as_toml(settings: Mapping[str, Any]) -> str:
    """An empty file is no scenario, so this always names the seed."""
    return tomli_w.dumps(nest({"seed": FIELDS["seed"].default, **settings}))


def as_command(start: str, settings: Mapping[str, Any]) -> str:
    options = [f"--set {shlex.quote(_assignment(key, value))}" for key, value in settings.items()]
    return " \\\n  ".join([start, *options])


def _assignment(key: str, value: object) -> str:
    plain = f"{key}={value}"
    if plain.isprintable() and parse_overrides([plain]) == {key: value}:
        return plain
    return f"{key}={_inline(value)}"


def _inline(value: object) -> str:
    """TOML on one line."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_inline(k)} = {_inline(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return json.dumps(value, ensure_ascii=False)
