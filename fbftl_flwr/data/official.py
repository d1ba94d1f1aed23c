"""Readers for the official files of the papers' data sets."""

import csv
import gzip
import os
import pickletools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.data.records import Listing, Record
from fbftl_flwr.errors import InputError

DIGITS = tuple("0123456789")
CIFAR_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
CIFAR_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")


def read_digits() -> Listing:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    # Enlarged to 32 pixels: on the 8x8 originals Grad-CAM would have a 1x1 map.
    return Listing(_records(images, digits.target, DIGITS, test=False), DIGITS, "digits", 32)


def _records(
    images: NDArray[Any], labels: Sequence[int] | NDArray[Any], names: Sequence[str], *, test: bool
) -> Iterator[Record]:
    return (Record(image, names[label], test) for image, label in zip(images, labels, strict=True))


def _named(files: Sequence[str], *names: str) -> Path:
    for name in names:
        for path in files:
            if os.path.basename(path) == name:
                return Path(path)
    raise InputError(f"{names[0]} is missing")


def _read_idx(path: Path) -> NDArray[np.uint8]:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_fashion_mnist(files: Sequence[str]) -> Listing:
    def records() -> Iterator[Record]:
        for part in ("train", "t10k"):
            names = (f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte")
            images, labels = (_read_idx(_named(files, f"{name}.gz", name)) for name in names)
            yield from _records(images, labels, FASHION_CLASSES, test=part == "t10k")

    return Listing(records(), FASHION_CLASSES, "fashion-mnist", 28)


def _scan_pickle(path: Path) -> tuple[bytes, list[int]]:
    """Pixels and labels from a pickled batch's opcodes, none of which is run."""
    pixels, labels, key = b"", [], b""
    for opcode, value, _ in pickletools.genops(path.read_bytes()):
        if isinstance(value, str | bytes | bytearray):
            key = value.encode("latin-1") if isinstance(value, str) else bytes(value)
            pixels = max(pixels, key, key=len)
        elif key == b"labels" and opcode.name == "BININT1" and isinstance(value, int):
            labels.append(value)
    return pixels, labels


def read_cifar10(files: Sequence[str]) -> Listing:
    def records() -> Iterator[Record]:
        for batch in CIFAR_BATCHES:
            path = _named(files, f"{batch}.bin", batch)
            if path.suffix == ".bin":
                rows = np.fromfile(path, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
                pixels, labels = rows[:, 1:].tobytes(), rows[:, 0].tolist()
            else:
                pixels, labels = _scan_pickle(path)
            images = np.frombuffer(pixels, np.uint8).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            yield from _records(images, labels, CIFAR_CLASSES, test=batch == "test_batch")

    return Listing(records(), CIFAR_CLASSES, "cifar10", 32)


def read_svhn(files: Sequence[str]) -> Listing:
    from scipy.io import loadmat

    def records() -> Iterator[Record]:
        for part in ("train", "test"):
            stored = loadmat(_named(files, f"{part}_32x32.mat"))
            images, labels = stored["X"].transpose(3, 0, 1, 2), stored["y"].ravel() % 10
            yield from _records(images, labels.astype(int), DIGITS, test=part == "test")

    return Listing(records(), DIGITS, "svhn", 32)


def read_gtsrb(files: Sequence[str]) -> Listing:
    """Whole images, without cropping to the annotated box."""
    with _named(files, "GT-final_test.csv").open(newline="") as stream:
        truth = {row["Filename"]: row["ClassId"] for row in csv.DictReader(stream, delimiter=";")}
    images = [Path(path) for path in files if path.endswith(".ppm")]
    train = [
        Record(path, f"{int(path.parent.name):02}")
        for path in images
        if path.parts[-4:-2] == ("Final_Training", "Images")
    ]
    test = [
        Record(path, f"{int(truth[path.name]):02}", test=True)
        for path in images
        if path.parts[-3:-1] == ("Final_Test", "Images")
    ]
    if not train or not test:
        raise InputError("GTSRB needs both Final_Training/Images and Final_Test/Images")
    return Listing(train + test, name="gtsrb", size=32)


@dataclass(frozen=True)
class Official:
    marker: str  # Matches the end of a path that only this data set has.
    read: Callable[[Sequence[str]], Listing]


FORMATS: Mapping[str, Official] = {
    "fashion-mnist": Official(r"train-images-idx3-ubyte(\.gz)?", read_fashion_mnist),
    "cifar10": Official(r"data_batch_1(\.bin)?", read_cifar10),
    "svhn": Official(r"train_32x32\.mat", read_svhn),
    "gtsrb": Official(r"Final_Training/Images/.*", read_gtsrb),
}


def recognise(root: Path, files: Sequence[str]) -> Official | None:
    below = "\n".join(path[len(str(root)) :] for path in files).replace(os.sep, "/")
    found = [name for name, known in FORMATS.items() if re.search(f"/{known.marker}$", below, re.M)]
    if len(found) > 1:
        raise InputError(f"it holds both {found[0]} and {found[1]}; name the folder of one")
    return FORMATS[found[0]] if found else None
