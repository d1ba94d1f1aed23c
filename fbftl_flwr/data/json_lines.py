"""A file with one JSON object on each line."""

import json
from pathlib import Path

from fbftl_flwr.data.image_files import ImageFiles
from fbftl_flwr.data.tables import Table
from fbftl_flwr.runtime.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def json_table(path: Path) -> Table:
    lines, rows = [], []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise InputError(f"line {number} is not a JSON object in UTF-8; put one on each line")
        lines.append(number)
        rows.append(row)
    names = list(dict.fromkeys(name for row in rows for name in row))
    columns = {name: [_cell(row.get(name)) for row in rows] for name in names}
    values = {
        name: column
        for name, column in columns.items()
        if not any(isinstance(cell, list | dict) for cell in column)
    }
    return Table(names, values, ImageFiles(path.parent), lambda index: f"line {lines[index]}")


def _cell(value: object) -> object:
    """Python writes a data frame's empty cell as NaN."""
    return None if value != value else value
