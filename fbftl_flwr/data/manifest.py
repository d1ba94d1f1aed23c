"""A CSV file of image paths and labels, as people and spreadsheets save it."""

import csv
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fbftl_flwr.data.columns import find_columns, label_text
from fbftl_flwr.data.folders import is_image
from fbftl_flwr.data.records import PART_NAMES, Record, test_part
from fbftl_flwr.errors import InputError

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20

Row = tuple[int, list[str]]


def read_manifest(path: Path) -> list[Record]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError('it is not UTF-8; save it as "CSV UTF-8"') from error
    columns, rows = _table(text)
    entries = [_entry(line, cells, columns, path.parent) for line, cells in rows]
    held_out = test_part(part for _, _, part, _ in entries)
    records: dict[Path, Record] = {}
    for (line, _), (image, label, part, owner) in zip(rows, entries, strict=True):
        record = Record(image, label, part == held_out, "" if part == held_out else owner)
        # A repeated row would let one image into two parts.
        if records.setdefault(image, record) != record:
            raise InputError(f"line {line}: {image.name} is listed twice, with different values")
    return list(records.values())


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _table(text: str) -> tuple[dict[str, int], list[Row]]:
    """The header is the first row that names a path and a label, whatever lies above it."""
    for delimiter in DELIMITERS:
        rows = _rows(text, delimiter)
        for _, (_, header) in zip(range(HEADER_SEARCH_ROWS), rows, strict=False):
            columns = find_columns(header)
            if {"image", "label"} <= columns.keys():
                return columns, [row for row in rows if row[1] != header]
    for delimiter in DELIMITERS:
        bare = list(_rows(text, delimiter))
        if bare and all(len(cells) == 2 and is_image(cells[0]) for _, cells in bare):
            return {"image": 0, "label": 1}, bare
    raise InputError("no header row names a `path` column and a `label` column")


def _entry(
    line: int, cells: list[str], columns: dict[str, int], folder: Path
) -> tuple[Path, str, str, str]:
    values = {role: cells[index] if index < len(cells) else "" for role, index in columns.items()}
    for role in ("image", "label"):
        if not values[role]:
            raise InputError(f"line {line}: the {role} is empty")
    image = Path(os.path.normpath(folder / re.sub(r"\\", "/", values["image"])))
    if not image.is_file():
        raise InputError(f"line {line}: there is no file {image}")
    part = PART_NAMES.get(values.get("split", "train").lower())
    if part is None:
        raise InputError(f"line {line}: split {values['split']!r} is not train, val or test")
    return image, label_text(values["label"]), part, values.get("client", "")
