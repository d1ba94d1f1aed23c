"""The built-in methods' descriptions, read without importing them or PyTorch.

`catalogue.json` is generated from the classes by `make generate`.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from fbftl_flwr.methods.description import About
from fbftl_flwr.methods.stages import STAGES, Stage

FILE = Path(__file__).with_suffix(".json")
TOLD_ATTACKERS = "defense.attackers"


class Setting(NamedTuple):
    key: str
    field: str
    types: list[str]  # Of "bool", "int", "float", "str" and "NoneType".
    choices: list[str]
    default: Any
    help: str
    limits: dict[str, float]
    only_with: dict[str, list[Any]]


class Entry(NamedTuple):
    about: About
    path: str  # As in package.module:Name.
    settings: list[Setting]

    @property
    def keys(self) -> list[str]:
        return [*filter(None, [self.about.switch]), *(setting.key for setting in self.settings)]


def _read() -> dict[Stage, list[Entry]]:
    stored = json.loads(FILE.read_bytes())
    return {
        stage: [
            Entry(About(**own["about"]), own["path"], [Setting(**s) for s in own["settings"]])
            for own in stored.get(stage.title, ())
        ]
        for stage in STAGES
    }


CATALOGUE = _read()


def names(stage: Stage) -> list[str]:
    return list(dict.fromkeys([stage.off, *(entry.about.name for entry in CATALOGUE[stage])]))
