"""Reading a scenario from a file, a name and `KEY=VALUE` overrides."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fbftl_flwr.methods.plugins import HF_PREFIX, is_import_path
from fbftl_flwr.methods.stages import CHOSEN
from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.scenario import rules
from fbftl_flwr.scenario.choices import DATA_SETS, MODELS
from fbftl_flwr.scenario.keys import FIELDS, flatten, nest
from fbftl_flwr.scenario.schema import Scenario, suggest

MAX_FILE_BYTES = 2**20
PLUG_IN_KEYS = ("model.name", *(stage.key for stage in CHOSEN))

Source = str | os.PathLike[str] | None


def experiments() -> dict[str, Path]:
    """The shipped scenario files, which lie inside the package in a wheel, and else beside it."""
    package = Path(__file__).parents[1]
    folder = package / "experiments"
    if not folder.is_dir():
        folder = package.parent / "experiments"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_file(source: Source) -> tuple[dict[str, Any], Path]:
    """A file's tables, and the folder that its relative paths start from."""
    if source is None:
        return {}, Path.cwd()
    path = Path(source).expanduser()
    if not path.is_file():
        shipped = experiments()
        name = str(source).removesuffix(".toml").removeprefix("experiments/")
        if name not in shipped:
            close = suggest(name, shipped)
            hint = close if close.endswith("?") else "`fbftl list` names the experiments"
            raise InputError(f"{source} is neither a file nor an experiment; {hint}")
        path = shipped[name]
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        text = path.read_text(encoding="utf-8-sig")
        values = _stored(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}{_show_line(text, error)}") from error
    except (OSError, RecursionError, ValueError) as error:
        raise InputError(f"cannot read {path}: {brief(error)}") from error
    if not text.strip():
        raise InputError(f"{path} is empty; name no file to run the default audit")
    return values, path.absolute().parent


def _stored(text: str) -> dict[str, Any]:
    """A run's `scenario.json`. That of an app counts the rounds that the app chose."""
    if not isinstance(values := json.loads(text), dict):
        raise InputError("it holds no table of settings")
    if flatten(values).get("app.model"):
        values.pop("rounds", None)
    return values


def _show_line(text: str, error: Exception) -> str:
    """With escapes, so that a curly quote or a non-breaking space can be seen."""
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1][:100] if place else ""
    return line and f"\n  {line!a}\nText needs straight quotes, and a Windows path single ones."


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Values are TOML; anything that is not, is text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise InputError(f"--set {assignment}: expected KEY=VALUE")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        # A folder may be called 2024 or 2024-05-01.
        is_text = key in FIELDS and FIELDS[key].annotation in (str, str | None)
        overrides[key] = text if is_text and not isinstance(value, str) else value
    return overrides


def anchor(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Flat settings with absolute paths, so that every engine's processes find the same files."""
    flat = flatten(values)
    for key, value in flat.items():
        if isinstance(value, os.PathLike):
            flat[key] = os.path.abspath(folder / Path(value).expanduser())
        elif isinstance(value, str) and value:
            flat[key] = _anchored(key, value, folder)
        elif isinstance(value, list | tuple) and key in PLUG_IN_KEYS:
            flat[key] = [_anchored(key, v, folder) if isinstance(v, str) else v for v in value]
    return flat


def _anchored(key: str, value: str, folder: Path) -> str:
    is_app_file = key in ("app.model", "app.test") and ".py:" in value
    if (key in PLUG_IN_KEYS or is_app_file) and is_import_path(value):
        location, _, name = value.rpartition(":")
        file = folder / Path(location.removesuffix(".py") + ".py").expanduser()
        is_file = location.endswith(".py") or file.is_file()
        return f"{os.path.abspath(file)}:{name}" if is_file else value
    if key in ("model.name", "app.tokenizer") and value.lower() not in MODELS:
        saved = os.path.abspath(folder / Path(value.removeprefix(HF_PREFIX)).expanduser())
        return saved if os.path.isdir(saved) else value
    if key in ("data.source", "data.public"):
        if value in DATA_SETS:
            return value
        if rules.is_hub_id(value) and not (folder / value.partition("/")[0]).exists():
            return value
    elif key != "model.weights" or not rules.is_weights_path(value):
        return value
    return os.path.abspath(folder / Path(value).expanduser())


def validate(flat: Mapping[str, Any], *, check_paths: bool = True) -> Scenario:
    """Every problem is reported at once, each with its key. An empty value means the default."""
    known = {key: value for key, value in flat.items() if _is_known(key) and value != ""}
    problems = [_unknown(key) for key in flat if not _is_known(key)]
    try:
        scenario = Scenario.model_validate(nest(known))
    except ValidationError as error:
        found: dict[str, str] = {}
        for detail in error.errors():
            key = ".".join(map(str, detail["loc"][:2]))
            message = detail["msg"].removeprefix("Value error, ")
            given = "" if detail["type"] == "value_error" else f", not {brief(detail['input'], 60)}"
            found.setdefault(key, f"{key}: {message.replace('Input should', 'must')}{given}")
        problems += found.values()
    else:
        problems += rules.conflicts(scenario)
        problems += rules.missing_paths(scenario) if check_paths else []
    if problems:
        raise InputError("\n".join(problems))
    return scenario


def _is_known(key: str) -> bool:
    table = ".".join(key.split(".")[:2])
    return key in FIELDS or (table in FIELDS and table.endswith(("options", "config")))


def _unknown(key: str) -> str:
    if key.startswith("sweep."):
        return f"{key}: this file is a sweep; run it with `fbftl sweep`"
    if inside := [name for name in FIELDS if name.startswith(f"{key}.")]:
        return f"{key}: this is a section; did you mean {inside[0]}?"
    elsewhere = [name for name in FIELDS if name.split(".")[-1] == key.split(".")[-1]]
    hint = suggest(key.lower(), FIELDS)
    if len(elsewhere) == 1 or (elsewhere and not hint.endswith("?")):
        hint = f"did you mean {elsewhere[0]}?"
    return f"{brief(key, 80)}: unknown key" + (f"; {hint}" if hint.endswith("?") else "")


def load_scenario(
    source: Source | Scenario = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    check_paths: bool = True,
) -> Scenario:
    """Paths in a file start from that file's folder, and those in `overrides` from this one."""
    if isinstance(source, Scenario):
        values, folder = source.model_dump(exclude_none=True), Path.cwd()
    else:
        values, folder = read_file(source)
    flat = anchor(values, folder) | anchor(overrides or {}, Path.cwd())
    return validate(flat, check_paths=check_paths)


def from_run_config(run_config: Mapping[str, Any], *, check_paths: bool = True) -> Scenario:
    """Flower's run config lists every key, as an empty string unless it was set."""
    given = {key: value for key, value in run_config.items() if value != "" and key in FIELDS}
    return load_scenario(run_config.get("scenario") or None, given, check_paths=check_paths)
