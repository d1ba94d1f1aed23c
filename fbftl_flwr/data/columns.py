"""Which columns of a table hold the images or texts, the labels, the parts and the clients."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fbftl_flwr.data.records import PART_NAMES, part_in, words_in
from fbftl_flwr.runtime.errors import InputError, brief

TEXT_NAMES = (
    *("text", "sentence", "review", "reviewtext", "content", "utterance", "message", "sms"),
    *("tweet", "comment", "commenttext", "body", "document", "question", "query"),
)
WEAK_LABELS = ("y", "intent", "sentiment")
# For each role, the names that people give its column, in order of preference.
ALIASES = {
    "input": (
        *("path", "filepath", "imagepath", "filename", "file", "image", "img", "images"),
        *("filepaths", "imagename", "imageid", "id", "x", *TEXT_NAMES),
    ),
    "label": (
        *("label", "labels", "class", "classid", "classname", "category", "target", *WEAK_LABELS),
    ),
    "split": ("split", "part", "set", "subset"),
    "client": ("client", "clientid"),
}
FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
# What spreadsheets, R and data frames write in an empty cell.
MISSING = frozenset({"", "nan", "NaN", "NA", "N/A", "#N/A", "NULL", "<NA>"})
MOST_SPLIT_VALUES = 6

Values = Mapping[str, Sequence[Any]]


class Columns(NamedTuple):
    """The columns that the user named; the others are found."""

    input: str | None = None
    label: str | None = None
    client: str | None = None
    split: str | None = None


class NoSuchColumnError(InputError):
    """The data lacks a column that the user named."""

    def __init__(self, role: str, reason: str) -> None:
        super().__init__(f"data.{role}_column is set, but {reason}")
        self.role = role


def refuse_named(columns: Columns, reason: str) -> None:
    for role, name in columns._asdict().items():
        if name is not None:
            raise NoSuchColumnError(role, reason)


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def named_for(role: str, names: Sequence[str], columns: Columns) -> list[str]:
    """The columns whose names suit a role, best first."""
    if (given := getattr(columns, role)) is not None:
        return [given] if given in names else [n for n in names if plain(n) == plain(given)]
    free = [name for name in names if plain(name) not in map(plain, filter(None, columns))]
    return [name for alias in ALIASES[role] for name in free if plain(name) == alias]


def candidates(role: str, names: Sequence[str], columns: Columns) -> list[str]:
    """Like `named_for`, but a column that the user named must exist, and none twice."""
    found = named_for(role, names, columns)
    if not found and (given := getattr(columns, role)) is not None:
        raise NoSuchColumnError(role, f"{given!r} is not among the columns {listed(names)}")
    if len(found) > 1 and plain(found[0]) == plain(found[1]):
        raise InputError(f"two columns are named {found[0]!r}; rename one")
    return found


def only(role: str, found: Sequence[str], meaning: Callable[[str], object]) -> str:
    """The first of several columns, provided that they all mean the same."""
    if any(meaning(name) != meaning(found[0]) for name in found[1:]):
        raise InputError(
            f"columns {listed(found)} could each be the {role}; set data.{role}_column to one"
        )
    return found[0]


def not_found(role: str, names: Sequence[str]) -> InputError:
    return InputError(
        f"it has no `{ALIASES[role][0]}` column; set data.{role}_column to one of {listed(names)}"
    )


def label_column(names: Sequence[str], values: Values, columns: Columns) -> str:
    if not (found := candidates("label", names, columns)):
        raise not_found("label", names)
    if plain(found[0]) == "label":
        return found[0]
    # Beside another candidate, `y` is a coordinate, and `intent` may say something else.
    rivals = [found[0], *(name for name in found[1:] if plain(name) not in WEAK_LABELS)]
    return only("label", rivals, lambda name: _grouping(values[name]))


def split_columns(values: Values) -> list[str]:
    """Columns that say train and test whatever they are called, and flags such as `is_test`."""
    found = []
    for name, column in values.items():
        distinct = set(map(str, column))
        parts = {part_of(name, value) for value in distinct if len(distinct) <= MOST_SPLIT_VALUES}
        if len(parts - {None}) > 1:
            found.append(name)
    return found


def part_of(column: str, value: object) -> str | None:
    flag = FLAGS.get(cell_text(value).lower())
    if flag is None:
        return part_in(str(value))
    words = [word for word in words_in(column) if word not in ("is", "in", "set", "image", "img")]
    if len(words) != 1 or (part := PART_NAMES.get(words[0])) is None:
        return None
    return part if flag else "test" if part == "train" else "train"


def cell_text(value: object) -> str:
    """Spreadsheets and data frames turn the label 3 into 3.0."""
    text = value.decode() if isinstance(value, bytes) else "" if value is None else str(value)
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def _grouping(values: Iterable[object]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(str(value), len(numbers)) for value in values]


def listed(names: Sequence[str]) -> str:
    return brief(", ".join(map(repr, names)), 200)
