"""One table's file, or a folder of them, in any of the formats."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fbftl_flwr.data.columns import Columns, NoSuchColumnError, named_for
from fbftl_flwr.data.json_lines import JSON_SUFFIXES, json_table
from fbftl_flwr.data.manifest import MANIFEST_SUFFIXES, csv_table
from fbftl_flwr.data.parquet import parquet_table
from fbftl_flwr.data.records import Listing, part_in
from fbftl_flwr.data.tables import Table, read_tables
from fbftl_flwr.runtime.errors import InputError

TABLE_SUFFIXES = (".parquet", *MANIFEST_SUFFIXES, *JSON_SUFFIXES)


def read_table_files(
    root: Path, files: Sequence[str], columns: Columns, *, texts: bool = False
) -> Listing:
    """A file's part is in its name or its folder's, as in `train-00000-of-00001.parquet`."""
    parts = {name: _part(name) for name in (Path(path).relative_to(root) for path in files)}
    tables = [
        replace(_table(root, name, columns, texts, alone=len(parts) == 1), part=part or "train")
        for name, part in parts.items()
    ]
    folders = sorted({name.parent.as_posix() for name in parts if part_in(name.name) == "train"})
    if len(folders) > 1 and not named_for("client", tables[0].names, columns):
        raise InputError(f"{folders[0]} and {folders[1]} each hold a training part; name one")
    listing = read_tables(tables, columns, texts=texts)
    unnamed = [name for name, part in parts.items() if part is None]
    if not unnamed or "train" not in parts.values():
        return listing
    warning = f"Files that name no part, such as {unnamed[0].name}, were taken as training data."
    return replace(listing, warnings=[*listing.warnings, warning])


def text_tables_among(root: Path, files: Sequence[str]) -> list[str]:
    """Those of one format, as a folder may hold the same rows in several. Where some are named
    after their parts, the others are notes, such as a list of the classes."""
    for suffix in TABLE_SUFFIXES:
        if found := [path for path in files if path.lower().endswith(suffix)]:
            named = [path for path in found if _part(Path(path).relative_to(root))]
            has_training = any(_part(Path(path).relative_to(root)) == "train" for path in named)
            return named if has_training else found
    raise InputError("a text model needs a table: a .csv, .tsv, .jsonl or .parquet file")


def _part(name: Path) -> str | None:
    return next(filter(None, map(part_in, reversed(name.parts))), None)


def _table(root: Path, name: Path, columns: Columns, texts: bool, *, alone: bool) -> Table:
    path, title = root / name, name.as_posix()
    if path.suffix.lower() == ".parquet":
        return parquet_table(path, title)
    try:
        is_json = path.suffix.lower() in JSON_SUFFIXES
        table = json_table(path) if is_json else csv_table(path, columns, texts=texts)
    except InputError as error:
        if alone or isinstance(error, NoSuchColumnError):
            raise
        raise InputError(f"{title}: {error}") from error
    return table if alone else replace(table, row_name=lambda n: f"{title}, {table.row_name(n)}")
