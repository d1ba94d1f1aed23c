"""What a run's result depends on besides its settings: the content of its data, and its code."""

import hashlib
from collections.abc import Mapping
from os.path import isfile
from pathlib import Path
from typing import Any

from fbftl_flwr.assembly.plan import Plan
from fbftl_flwr.disk.code_digest import PACKAGE, code_digest
from fbftl_flwr.disk.hashing import digest_arrays, digest_of
from fbftl_flwr.methods.plugins import is_import_path, plug_in_digest
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.store.origin import CODE, DATA, SPLIT, Origin


def federation_code() -> str | None:
    """All of our code that can change a figure."""
    apps = (f"{PACKAGE}.server_app.audit", f"{PACKAGE}.client_app")
    return code_digest(*apps, without=("report", "evaluation.gallery"))


def origin_of(plan: Plan) -> Origin:
    scenario, data, defense = plan.scenario, plan.data, plan.scenario.defense
    origin: Origin = {
        CODE: federation_code(),
        DATA: digest_of(data.classes, data.source_digest),
        SPLIT: data.split_digest,
    }
    if scenario.model.resolved_weights != "none":
        origin["model.weights"] = digest_arrays(to_arrays(plan.pretrainer.initial.backbone))
    for key, name, options in (
        ("model.name", scenario.model.name, {}),
        ("attack.name", scenario.attack.name, scenario.attack.options),
        ("defense.aggregator", defense.aggregator, defense.aggregator_options),
        ("defense.filter", defense.filter, defense.filter_options),
    ):
        if is_import_path(name):
            code = plug_in_digest(name, key)
            origin[key] = code and digest_of(code, _named_files(options))
    return origin


def _named_files(options: Mapping[str, Any]) -> list[str]:
    """The content of files that a plug-in's options name, such as a trigger's picture."""
    values = [v for value in flatten(options).values() for v in _as_list(value)]
    return [_digest_file(Path(v)) for v in values if isinstance(v, str) and isfile(v)]


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _digest_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
