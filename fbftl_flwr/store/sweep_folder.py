"""The list of a sweep's cells."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fbftl_flwr.disk.files import write_json
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.store.result import FORMAT, Stored
from fbftl_flwr.store.run_folder import read_json

INDEX, CELLS = "sweep.json", "cells"


class CellEntry(Stored):
    folder: str
    labels: dict[str, Any] = {}
    labelled: dict[str, list[str]] = {}  # For each axis that the user labelled, the keys it sets.
    error: str | None = None


def write_index(path: Path, cells: list[CellEntry]) -> None:
    write_json(path / INDEX, {"format": FORMAT, "cells": [cell.model_dump() for cell in cells]})


def read_index(path: Path) -> list[CellEntry] | None:
    if not (path / INDEX).is_file():
        return None
    try:
        return [CellEntry.model_validate(cell) for cell in read_json(path / INDEX)["cells"]]
    except (ValidationError, KeyError, TypeError) as error:
        raise InputError(f"{path / INDEX} is damaged") from error


def sweep_of(run: Path) -> tuple[Path, CellEntry] | None:
    """The sweep that this run is a cell of, if any."""
    sweep = run.parent.parent
    cells = read_index(sweep) if run.parent.name == CELLS else None
    return next(((sweep, cell) for cell in cells or () if sweep / cell.folder == run), None)
