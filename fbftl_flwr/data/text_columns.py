"""A table's texts."""

import re

from fbftl_flwr.data.columns import (
    TEXT_NAMES,
    Columns,
    Values,
    candidates,
    label_column,
    listed,
    only,
    plain,
)
from fbftl_flwr.runtime.errors import InputError

LOOKED_AT = 100


def text_column(values: Values, columns: Columns) -> str:
    names = list(values)
    named = candidates("input", names, columns)
    if columns.input is not None:
        return named[0]
    if found := [name for name in named if plain(name) in TEXT_NAMES]:
        return found[0] if plain(found[0]) == "text" else only("input", found, str)
    taken = {label_column(names, values, columns), *columns}
    if not (found := [name for name in prose_columns(values) if name not in taken]):
        raise InputError(
            f"it has no `text` column; set data.input_column to one of {listed(names)}"
        )
    return only("input", found, str)


def prose_columns(values: Values) -> list[str]:
    """Those in which most cells hold several words."""
    return [
        name
        for name, column in values.items()
        if 2 * sum(map(_is_prose, column[:LOOKED_AT])) > len(column[:LOOKED_AT])
    ]


def text_of(cell: object) -> bytes:
    """The same in every format: without space around it, and with plain line ends."""
    text = cell.decode() if isinstance(cell, bytes) else "" if cell is None else str(cell)
    return re.sub(r"\r\n?", "\n", text.replace("\0", " ")).strip().encode(errors="replace")


def _is_prose(cell: object) -> bool:
    return isinstance(cell, str) and len(re.findall(r"[^\W\d]+", cell)) > 2 and " " in cell
