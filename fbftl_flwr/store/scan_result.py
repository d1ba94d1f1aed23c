"""The contents of a scan's `result.json`."""

from pathlib import Path

from pydantic import ValidationError

from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.store.result import Rate, Stored
from fbftl_flwr.store.run_folder import RunFolder, read_json

SCAN_FORMAT = 1
TRIGGERS_FILE = "triggers.safetensors"
CLASSES_SHOWN = 10  # In the picture and on the terminal.


class ClassFinding(Stored):
    """The smallest trigger that the search reached for one class."""

    name: str
    size: float  # The sum of its mask: a pixel that is half covered counts as half.
    ratio: float  # Its size over the lower quartile of the other classes' triggers.
    success: Rate  # On held-out images that neither belong to the class nor were given it.
    found: bool  # False if it fails on most of them, so that the class could not be judged.
    suspect: bool


class Limits(Stored):
    """A trigger at or under either makes its class a suspect."""

    ratio: float
    size: float | None  # Only among few classes, and only for the smallest trigger.


class ScanResult(Stored):
    scan_format: int = SCAN_FORMAT
    suspects: list[str]  # Empty does not mean that the model has no backdoor.
    findings: list[ClassFinding]  # Those that were found, from the smallest; then the rest.
    limits: Limits
    accuracy: Rate  # On all held-out images.
    search_images: int
    classes: list[str]
    image_shape: list[int]
    model: str
    model_digest: str
    data: str
    seed: int
    warnings: list[str]
    seconds: float
    environment: dict[str, str]


def is_scan(folder: Path) -> bool:
    file = RunFolder(folder).result_file
    return file.is_file() and "scan_format" in read_json(file)


def read_scan(folder: Path) -> ScanResult:
    file = RunFolder(folder).result_file
    stored = read_json(file)
    if stored.get("scan_format") != SCAN_FORMAT:
        raise InputError(f"{file} is in a later format; upgrade fbftl-flwr")
    try:
        return ScanResult.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{file} is damaged") from error
