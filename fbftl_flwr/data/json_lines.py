"""A file with one JSON object on each line, or with one list of them."""

import codecs
import json
from pathlib import Path
from typing import Any

from fbftl_flwr.data.image_files import ImageFiles
from fbftl_flwr.data.tables import Table
from fbftl_flwr.runtime.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def json_table(path: Path) -> Table:
    stored = path.read_bytes()
    content = stored.removeprefix(codecs.BOM_UTF8).strip()
    if not content:
        raise InputError("it is empty")
    if content.startswith(b"["):
        found = {f"record {n}": row for n, row in enumerate(_parsed(content) or [None], start=1)}
    else:
        lines = enumerate(stored.splitlines(), start=1)
        found = {f"line {number}": _parsed(line) for number, line in lines if line.strip()}
    for place, row in found.items():
        if not isinstance(row, dict):
            raise InputError(f"{place} is not a JSON object in UTF-8; put one on each line")
    places, rows = list(found), list(found.values())
    names = list(dict.fromkeys(name for row in rows for name in row))
    columns = {name: [_cell(row.get(name)) for row in rows] for name in names}
    values = {
        name: column
        for name, column in columns.items()
        if not any(isinstance(cell, list | dict) for cell in column)
    }
    return Table(names, values, ImageFiles(path.parent), places.__getitem__)


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None


def _cell(value: object) -> object:
    """Python writes a data frame's empty cell as NaN."""
    return None if value != value else value
