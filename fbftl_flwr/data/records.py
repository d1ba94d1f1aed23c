"""What every reader yields."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".jpe", ".jp2", ".tga"}
)
PART_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "eval": "val",
    "test": "test",
    "testing": "test",
    "holdout": "test",
}

ImageSource = Path | bytes | NDArray[Any]


def is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES


def words_in(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def part_in(name: str) -> str | None:
    """The part that a name such as `seg_train` or `PublicTest` mentions first."""
    return next((PART_NAMES[word] for word in words_in(name) if word in PART_NAMES), None)


def test_part(parts: Iterable[str]) -> str | None:
    """The part to evaluate on. Beside a test part, validation images are trained on."""
    present = set(parts)
    if len(present) < 2:
        return None
    return "test" if "test" in present else "val"


class Record(NamedTuple):
    image: ImageSource  # Or a text, in UTF-8.
    label: str
    test: bool = False
    owner: str = ""


@dataclass(frozen=True)
class Listing:
    """A data set before decoding."""

    records: Iterable[Record]
    classes: Sequence[str] = ()  # An official order; sorted labels otherwise.
    name: str = ""  # Set for the data sets known by name.
    size: int | None = None  # The side that the data set is known at.
    warnings: Sequence[str] = ()  # What was skipped or assumed, without absolute paths.
    linked_files: Sequence[str] = ()  # Images that a table points to, known once it is read.
