"""From the rows of tables, whatever their format, to records."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mode
from typing import Any, NamedTuple

from fbftl_flwr.data.columns import (
    FLAGS,
    MISSING,
    Columns,
    Values,
    candidates,
    cell_text,
    label_column,
    not_found,
    only,
    part_of,
    plain,
    split_columns,
)
from fbftl_flwr.data.image_files import ImageFiles
from fbftl_flwr.data.records import PART_NAMES, ImageSource, Listing, Record, is_image, test_part
from fbftl_flwr.data.text_columns import prose_columns, text_column, text_of
from fbftl_flwr.runtime.errors import InputError, brief


@dataclass(frozen=True)
class Table:
    """One file, or one part of a data set."""

    names: Sequence[str]
    values: Values  # The columns of numbers and text.
    files: ImageFiles
    row_name: Callable[[int], str]
    # The columns that hold the images themselves, which may not fit in memory.
    embedded: Mapping[str, Callable[[], Iterable[ImageSource]]] = field(default_factory=dict)
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # By column.
    part: str = "train"


class Row(NamedTuple):
    label: str | None
    part: str
    client: str


def read_tables(tables: Sequence[Table], columns: Columns, *, texts: bool = False) -> Listing:
    warnings: list[str] = []
    has_parts = len({table.part for table in tables}) > 1
    splits = _split_columns(tables, columns, warnings, by_values=not has_parts)
    rows = [_rows(table, columns, split) for table, split in zip(tables, splits, strict=True)]
    sources: list[Iterable[Any]] = [
        _texts(table, columns, warnings) if texts else _images(table, columns) for table in tables
    ]
    if len(tables) == 1 and splits == [None] and (found := _parts_in_paths(tables[0], sources[0])):
        rows = [[row._replace(part=part) for row, part in zip(rows[0], found, strict=True)]]
        warnings.append("The split was taken from the folders that the images lie in.")
    every = [row for some in rows for row in some]
    parts = {row.part for row in every}
    # Competitions publish their test images without labels.
    if len(parts) > 1 and {row.label for row in every if row.part == "test"} in ({None}, {"-1"}):
        parts.remove("test")
        warnings.append("The test part has no labels and was left out.")
    held_out = test_part(parts)

    def records() -> Iterator[Record]:
        listed: dict[object, Record] = {}
        for table, images, some in zip(tables, sources, rows, strict=True):
            is_linked = isinstance(images, list)
            for number, (image, row) in enumerate(zip(images, some, strict=True)):
                if row.part not in parts or image is None:
                    continue
                if row.label is None:
                    raise InputError(
                        f"{table.row_name(number)}: the label is empty, or says that it is missing"
                    )
                is_test = row.part == held_out
                record = Record(image, row.label, is_test, "" if is_test else row.client)
                # A repeated row would let one image into two parts.
                first = listed.setdefault(image, record) if is_linked else record
                if first is record:
                    yield record
                elif first != record:
                    where = table.row_name(number)
                    raise InputError(f"{where}: {image} is listed twice, with different values")

    linked = [str(path) for images in sources if isinstance(images, list) for path in images]
    return Listing(records(), warnings=warnings, linked_files=linked)


def _split_columns(
    tables: Sequence[Table], columns: Columns, warnings: list[str], *, by_values: bool
) -> list[str | None]:
    named = [candidates("split", table.names, columns) for table in tables]
    if any(named) or not by_values:
        return [found[0] if found else None for found in named]
    # A file may hold one part alone, so the values of all files count together.
    first = tables[0]
    taken = {label_column(first.names, first.values, columns), *columns}
    values = {
        name: [value for table in tables for value in table.values[name]]
        for name in first.values
        if name not in taken and all(name in table.values for table in tables)
    }
    found = [name for name in split_columns(values) if not is_image(str(values[name][0]))]
    if not found:
        return [None] * len(tables)
    name = only("split", found, lambda name: [part_of(name, v) == "train" for v in values[name]])
    # `is_valid` may mark the usable rows, and `test` a medical result.
    is_flag = cell_text(values[name][0]).lower() in FLAGS
    if is_flag and mode(part_of(name, value) for value in values[name]) != "train":
        raise InputError(
            f"column {name!r} looks like a split, but would hold out most rows; set "
            "data.split_column to it if that is meant, or else remove it"
        )
    warnings.append(f"Column {name!r} was taken as the split.")
    return [name] * len(tables)


def _parts_in_paths(table: Table, images: Iterable[Any]) -> list[str]:
    """Each image's part, if they all lie in folders named train, val or test, and not in one."""
    parts = []
    for path in images if isinstance(images, list) else ():
        folders = os.path.relpath(path.parent, table.files.folder).lower().split(os.sep)
        if not (part := next(filter(None, map(PART_NAMES.get, folders)), None)):
            return []
        parts.append(part)
    return parts if len(set(parts)) > 1 else []


def _rows(table: Table, columns: Columns, split: str | None) -> list[Row]:
    label = label_column(table.names, table.values, columns)
    client = next(iter(candidates("client", table.names, columns)), None)
    for name in (label, split, client):
        if name is not None and name not in table.values:
            raise InputError(f"column {name!r} must hold one number or name in each row")

    def text(name: str, number: int) -> str:
        value, names = table.values[name][number], table.class_names.get(name)
        if names:
            return names[value] if value in range(len(names)) else ""
        return cell_text(value)

    rows = []
    for number in range(len(table.values[label])):
        part = table.part if split is None else part_of(split, text(split, number))
        if part is None:
            raise InputError(
                f"{table.row_name(number)}: {brief(text(split or '', number), 40)!r} in column "
                f"{split!r} is not train, val or test; correct it, or rename the column"
            )
        name = text(label, number)
        if re.search(r"[\x00-\x1f]", name.strip()):  # Unseen, it would make a class of its own.
            raise InputError(f"{table.row_name(number)}: the label holds a control character")
        is_missing = not name or (name in MISSING and label not in table.class_names)
        rows.append(Row(None if is_missing else name, part, text(client, number) if client else ""))
    return rows


def _texts(table: Table, columns: Columns, warnings: list[str]) -> tuple[bytes | None, ...]:
    """None for a row that has no text."""
    texts = tuple(
        text_of(cell) or None for cell in table.values[text_column(table.values, columns)]
    )
    if empty := [number for number, text in enumerate(texts) if text is None]:
        first = table.row_name(empty[0])
        warnings.append(f"Rows with no text were left out: {len(empty):,}, from {first} on.")
    return texts


def _images(table: Table, columns: Columns) -> Iterable[Any]:
    """The images themselves, or a list of their paths."""
    name = _input_column(table, columns)
    if name in table.embedded:
        return table.embedded[name]()
    if name not in table.values:
        raise InputError(f"column {name!r} holds neither images nor their paths")
    paths = []
    for number, value in enumerate(table.values[name]):
        try:
            paths.append(table.files.find(cell_text(value)))
        except FileNotFoundError as error:
            raise InputError(f"{table.row_name(number)}: {error}") from error
    return paths


def _input_column(table: Table, columns: Columns) -> str:
    """What a column holds counts for more than its name."""
    named = candidates("input", table.names, columns)
    if columns.input is not None:
        return named[0]
    if table.embedded:
        return only("input", [n for n in named if n in table.embedded] or [*table.embedded], str)
    first = {name: cell_text(column[0]) for name, column in table.values.items() if len(column)}
    named = [name for name in named if name in first]
    others = [name for name in first if is_image(first[name])]
    # A column called `id` may only number the rows, so any other without repeats rivals it.
    ids = [name for name in named if plain(name) == "id"]
    rivals = [name for name in first if len(set(table.values[name])) == len(table.values[name])]
    groups = (
        [name for name in named if name not in ids],
        others,
        ids and [*dict.fromkeys(ids + rivals)],
    )
    for search in (table.files.at, table.files.matching):
        for names in groups:
            if found := [name for name in names if search(first[name])]:
                return only("input", found, lambda name: table.files.matching(first[name]))
    if not first:
        raise InputError("it holds no images")
    if not others and (
        prose := [n for n in prose_columns(table.values) if n in named or not named]
    ):
        raise InputError(
            f"column {prose[0]!r} holds texts, but this model takes images; set model.name to a "
            "text model, such as hf:sentence-transformers/all-MiniLM-L6-v2"
        )
    if not named + others:
        raise not_found("input", table.names)
    return (others + named)[0]  # Reading it will name the file that is missing.
