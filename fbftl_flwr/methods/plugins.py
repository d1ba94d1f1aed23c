"""Objects named by `package.module:Name` or `path/to/file.py:Name`."""

import importlib
import re
import sys
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from fbftl_flwr.methods.stages import Stage, fills
from fbftl_flwr.runtime.errors import InputError, brief

HF_PREFIX = "hf:"


def is_import_path(name: str) -> bool:
    if name.startswith(HF_PREFIX):
        return False
    return re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*", name) is not None


def is_transformers_model(name: str) -> bool:
    """One on the hub, or a folder, whose path a loaded scenario has made absolute."""
    return name.startswith(HF_PREFIX) or (Path(name).is_absolute() and not is_import_path(name))


def load_object(path: str, key: str) -> Any:
    """`key` is the setting that error messages name."""
    from fbftl_flwr.disk.code_digest import recording_imports  # Checking a scenario needs no NumPy.

    location, _, attribute = path.rpartition(":")
    file = Path(location).absolute() if location.endswith(".py") else None
    if file is not None and not file.is_file():
        raise InputError(f"{key}: there is no file {file}")
    if file is not None and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # So that it can import the files beside it.
    try:
        importlib.invalidate_caches()
        with recording_imports(name := _module_name(path)):
            module = importlib.import_module(name)
        if file is not None and not file.samefile(getattr(module, "__file__", None) or "/"):
            raise InputError(f"another module is already called {file.stem}; rename the file")
        return reduce(getattr, attribute.split("."), module)
    except Exception as error:  # A user's module can raise anything.
        raise InputError(f"{key}: cannot import {path}: {brief(error)}") from error


def create(path: str, options: Mapping[str, Any], stage: Stage) -> Any:
    """Call what `path` names with `options`; the object made must fill the stage."""
    named = load_object(path, stage.key)
    ready = fills(named, stage) and not isinstance(named, type) and not options
    try:
        created = named if ready else named(**options)
    except Exception as error:
        raise InputError(f"{stage.key}: cannot create {path}: {brief(error)}") from error
    if not fills(created, stage):
        raise InputError(f"{stage.key}: {path} has no `{stage.marks[0]}` method")
    return created


def plug_in_digest(path: str, key: str) -> str | None:
    """A digest of the code that `path` names, with all that it imports; None if unreadable."""
    from fbftl_flwr.disk.code_digest import code_digest

    load_object(path, key)
    return code_digest(_module_name(path), without=("report", "cli", "sweeps"))


def _module_name(path: str) -> str:
    location = path.rpartition(":")[0]
    return Path(location).stem if location.endswith(".py") else location
