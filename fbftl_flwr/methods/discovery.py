"""Finding the built-in methods' classes, to write `catalogue.json` from them."""

import importlib
import json
import pkgutil
from collections.abc import Iterator
from dataclasses import MISSING, Field, asdict
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from fbftl_flwr.methods.catalogue import FILE, Setting
from fbftl_flwr.methods.description import About, declared_settings
from fbftl_flwr.methods.stages import STAGES, Stage, fills

PACKAGES = ("fbftl_flwr.attacks", "fbftl_flwr.aggregators", "fbftl_flwr.defenses")
TYPES = (bool, int, float, str, type(None))


def catalogue_text() -> str:
    classes = sorted(_classes(), key=lambda cls: (cls.about.name, cls.about.switch))
    if idle := [cls for cls in classes if not any(fills(cls, stage) for stage in STAGES)]:
        raise TypeError(f"{idle[0].__name__} has no function that any stage calls")
    entries = {
        stage.title: [_entry(cls, stage) for cls in classes if fills(cls, stage)]
        for stage in STAGES
    }
    for title, own in entries.items():
        if len({(entry["about"]["name"], entry["about"]["switch"]) for entry in own}) < len(own):
            raise TypeError(f"{title}: two classes have one name")
    return json.dumps(entries, indent=1) + "\n"


def _classes() -> Iterator[Any]:
    for package in map(importlib.import_module, PACKAGES):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for value in vars(importlib.import_module(found.name)).values():
                is_defined_here = isinstance(value, type) and value.__module__ == found.name
                if is_defined_here and isinstance(vars(value).get("about"), About):
                    yield value


def _entry(cls: Any, stage: Stage) -> dict[str, Any]:
    return {
        "about": asdict(cls.about),
        "path": f"{cls.__module__}:{cls.__name__}",
        "settings": [_setting(own, stage)._asdict() for own in declared_settings(cls)],
    }


def _setting(own: "Field[Any]", stage: Stage) -> Setting:
    kinds = get_args(own.type) if get_origin(own.type) in (Union, UnionType) else (own.type,)
    choices = [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
    plain = [kind for kind in kinds if get_origin(kind) is not Literal]
    if not set(plain) <= set(TYPES):
        raise TypeError(f"{own.name}: a setting is a number, a flag, text or a choice")
    declared = own.metadata
    return Setting(
        key=f"{stage.section}.{declared['key'] or own.name}",
        field=own.name,
        types=[kind.__name__ for kind in plain],
        choices=choices,
        default=None if own.default is MISSING else own.default,
        help=declared["help"],
        limits=declared["limits"],
        only_with=declared["only_with"],
    )


if __name__ == "__main__":
    FILE.write_text(catalogue_text(), encoding="utf-8")
