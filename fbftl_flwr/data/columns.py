"""What people call the columns of a table of images."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fbftl_flwr.errors import InputError

# For each role, the first name that is present wins.
ALIASES = {
    "image": ("path", "filepath", "imagepath", "filename", "file", "image", "img", "images", "x"),
    "label": ("label", "labels", "class", "classid", "classname", "category", "target", "y"),
    "split": ("split", "part", "set", "subset"),
    "client": ("client", "clientid"),
}


class Columns(NamedTuple):
    """The columns that the user named; the others are found."""

    input: str | None = None
    label: str | None = None
    client: str | None = None
    split: str | None = None


def find_columns(names: Sequence[str]) -> dict[str, int]:
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    found = {}
    for role, aliases in ALIASES.items():
        if alias := next((alias for alias in aliases if alias in plain), None):
            if plain.count(alias) > 1:
                raise InputError(f"two columns are named {alias!r}")
            found[role] = plain.index(alias)
    return found


def label_text(label: object) -> str:
    """Spreadsheets and data frames turn the label 3 into 3.0."""
    text = label.decode() if isinstance(label, bytes) else str(label)
    if label is None or label != label:
        raise InputError("a label is missing")
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)
