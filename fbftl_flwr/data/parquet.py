"""Parquet files, and the Arrow layout that they share with Hugging Face data sets."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fbftl_flwr.data.image_files import ImageFiles
from fbftl_flwr.data.records import ImageSource
from fbftl_flwr.data.tables import Table
from fbftl_flwr.runtime.errors import InputError

BATCH_ROWS = 256

# Given a column's name, its Arrow arrays, a batch of rows at a time.
ColumnReader = Callable[[str], Iterable[Any]]


def parquet_table(path: Path, title: str) -> Table:
    import pyarrow.parquet as pq

    def read_column(name: str) -> Iterator[Any]:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as stored:
            yield from (batch[name] for batch in stored.iter_batches(BATCH_ROWS, columns=[name]))

    return arrow_table(pq.read_schema(path), read_column, path.parent, title, "train")


def arrow_table(schema: Any, read: ColumnReader, folder: Path, title: str, part: str) -> Table:
    import pyarrow as pa

    def cells(name: str) -> Iterator[Any]:
        return (cell for batch in read(name) for cell in batch.to_pylist())

    def images(name: str) -> Iterator[ImageSource]:
        for number, cell in enumerate(cells(name), start=1):
            if not isinstance(content := _content(cell), bytes):
                raise InputError(f"{title}, row {number}: column {name!r} holds no image's bytes")
            yield content

    values, embedded = {}, {}
    for column in schema:
        is_struct = pa.types.is_struct(column.type)
        is_image = is_struct and "bytes" in [inner.name for inner in column.type]
        if pa.types.is_nested(column.type) and not is_image:
            continue
        first = _content(next(cells(column.name), None))
        # Some writers store text as bytes, but an image's are not printable.
        if isinstance(first, bytes) and (is_image or not _is_text(first)):
            embedded[column.name] = partial(images, column.name)
        else:
            values[column.name] = [_content(cell) for cell in cells(column.name)]
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    class_names = {
        name: features[name]["names"] for name in values if "names" in features.get(name, ())
    }

    def row_name(number: int) -> str:
        return f"{title}, row {number + 1}"

    return Table(schema.names, values, ImageFiles(folder), row_name, embedded, class_names, part)


def _content(cell: Any) -> Any:
    return (cell["bytes"] or cell.get("path")) if isinstance(cell, dict) else cell


def _is_text(content: bytes) -> bool:
    text = content[:1000].decode(errors="replace")
    return text.isprintable() and "\N{REPLACEMENT CHARACTER}" not in text
