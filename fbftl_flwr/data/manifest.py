"""A CSV file of image paths and labels, as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fbftl_flwr.data.columns import Columns, named_for, refuse_named
from fbftl_flwr.data.image_files import ImageFiles
from fbftl_flwr.data.records import Listing, is_image
from fbftl_flwr.data.tables import Table, read_tables
from fbftl_flwr.runtime.errors import InputError

MANIFEST_SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20

Row = tuple[int, list[str]]


def read_manifest(path: Path, columns: Columns) -> Listing:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError('it is not UTF-8; save it as "CSV UTF-8"') from error
    header, rows = _table(text, columns)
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
            if "\n" in cell and (name in labels or _names_an_image(cell, files)):
                raise _open_quote(line)
    values = {name: [cells[index] for _, cells in rows] for index, name in enumerate(header)}
    table = Table(header, values, files, lambda number: f"line {rows[number][0]}")
    return read_tables([table], columns)


def _names_an_image(cell: str, files: ImageFiles) -> bool:
    """A note may run over several lines, but one that names images has swallowed their rows."""
    pieces = (piece.strip(' "') for piece in re.split(f"[{DELIMITERS}\n]", cell))
    return any(is_image(piece) or files.matching(piece) for piece in pieces if piece)


def _open_quote(line: int) -> InputError:
    return InputError(f"line {line}: a quote is not closed and swallows later rows; close it")


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:  # A cell has passed the module's limit of 128 KiB.
        raise _open_quote(line) from error


def _table(text: str, columns: Columns) -> tuple[list[str], list[Row]]:
    """The header is the first row that names an image and a label, or failing that either."""
    for wanted in (all, any):
        for delimiter in DELIMITERS:
            rows = _rows(text, delimiter)
            for line, header in islice(rows, HEADER_SEARCH_ROWS):
                roles = (named_for(role, header, columns) for role in ("input", "label"))
                if wanted(roles) and len(header) > 1 and not any(map(is_image, header)):
                    if any("\n" in name and re.search(r"\.\w+\b", name) for name in header):
                        raise _open_quote(line)
                    return header, [row for row in rows if row[1] != header]
    for delimiter in DELIMITERS:
        bare = list(_rows(text, delimiter))
        if bare and all(len(cells) == 2 and is_image(cells[0]) for _, cells in bare):
            return ["path", "label"], bare
    refuse_named(columns, "no header row has that name")
    raise InputError(
        "no header row names a `path` column and a `label` column; add one, or set "
        "data.input_column and data.label_column to the names that it uses"
    )
