"""What every reader yields."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm"}
)
PART_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def test_part(parts: Iterable[str]) -> str | None:
    """The part to evaluate on. Beside a test part, validation images are trained on."""
    present = set(parts)
    if len(present) < 2:
        return None
    return "test" if "test" in present else "val"


class Record(NamedTuple):
    image: Path | bytes | NDArray[Any]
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
