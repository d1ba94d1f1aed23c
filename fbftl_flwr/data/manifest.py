"""A CSV file of labels and image paths or texts, as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fbftl_flwr.data.columns import Columns, named_for, refuse_named
from fbftl_flwr.data.image_files import ImageFiles
from fbftl_flwr.data.records import is_image
from fbftl_flwr.data.tables import Table
from fbftl_flwr.runtime.errors import InputError

MANIFEST_SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20

Row = tuple[int, list[str]]


def csv_table(path: Path, columns: Columns, *, texts: bool) -> Table:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError('it is not UTF-8; save it as "CSV UTF-8"') from error
    header, rows, delimiter = _table(text, columns, "text" if texts else "path")
    if texts:
        rows = _text_rows(text, delimiter, header)
    files = ImageFiles(path.parent)
    labels = named_for("label", header, columns)[:1]
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"line {line} has more cells than the header; put quotes around a value that "
                "holds the separator"
            )
        cells.extend([""] * (len(header) - len(cells)))
        for name, cell in zip(header, cells, strict=False):
            if "\n" in cell and (name in labels or (not texts and _names_an_image(cell, files))):
                raise _open_quote(line)
    values = {name: [cells[index] for _, cells in rows] for index, name in enumerate(header)}
    return Table(header, values, files, lambda number: f"line {rows[number][0]}")


def _text_rows(text: str, delimiter: str, header: list[str]) -> list[Row]:
    """A text may run over several lines, so only strict quoting shows a quote left open. Many
    files with tabs use no quoting, and have a row on every line."""
    plain = list(_rows(text, delimiter, quoting=csv.QUOTE_NONE)) if delimiter == "\t" else []
    is_plain = bool(plain) and all(len(cells) == len(header) for _, cells in plain)
    try:
        rows = list(_rows(text, delimiter, strict=True))
    except InputError:
        if not is_plain:
            raise
        rows = []
    if is_plain and len(rows) < len(plain):
        rows = plain
    start = next((line for line, cells in rows if cells == header), rows[0][0])
    return [(line, cells) for line, cells in rows if line > start and cells != header]


def _names_an_image(cell: str, files: ImageFiles) -> bool:
    """A note may run over several lines, but one that names images has swallowed their rows."""
    pieces = (piece.strip(' "') for piece in re.split(f"[{DELIMITERS}\n]", cell))
    return any(is_image(piece) or files.matching(piece) for piece in pieces if piece)


def _open_quote(line: int) -> InputError:
    return InputError(f"line {line}: a quote is not closed and swallows later rows; close it")


def _rows(text: str, delimiter: str, **dialect: Any) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{_open_quote(line)}. Or else a cell there is past the limit of "
                f"{csv.field_size_limit():,} characters"
            ) from error
        raise InputError(
            f"line {line}: a quote is not closed at the end of its cell; put quotes around the "
            "whole cell, and double those inside it"
        ) from error


def _table(text: str, columns: Columns, usual: str) -> tuple[list[str], list[Row], str]:
    """The header, the rows and the separator. The header is the first row that names an input and
    a label, or failing that either. `usual` is the input column's usual name."""
    for wanted in (all, any):
        for delimiter in DELIMITERS:
            rows = _rows(text, delimiter)
            for line, header in islice(rows, HEADER_SEARCH_ROWS):
                roles = (named_for(role, header, columns) for role in ("input", "label"))
                if wanted(roles) and len(header) > 1 and not any(map(is_image, header)):
                    if any("\n" in name and re.search(r"\.\w+\b", name) for name in header):
                        raise _open_quote(line)
                    return header, [row for row in rows if row[1] != header], delimiter
    for delimiter in DELIMITERS:
        bare = list(_rows(text, delimiter))
        if bare and all(len(cells) == 2 and is_image(cells[0]) for _, cells in bare):
            return ["path", "label"], bare, delimiter
    refuse_named(columns, "no header row has that name")
    raise InputError(
        f"no header row names a `{usual}` column and a `label` column; add one, or set "
        "data.input_column and data.label_column to the names that it uses"
    )
