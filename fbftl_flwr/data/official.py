"""Readers for the official files of the papers' data sets."""

import csv
import gzip
import io
import os
import pickletools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.data.records import Listing, Record, is_image
from fbftl_flwr.runtime.errors import InputError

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
MOST_ILLUSTRATIONS = 100  # Image files that may accompany a data set's own.
MNIST_IMAGES = r"train-images[-.]idx3-ubyte(\.gz)?"
FIRST_FASHION_LABELS = (9, 0, 0, 3, 0, 2, 7, 2, 5, 5)
FIRST_MNIST_LABELS = (5, 0, 4, 1, 9, 2, 1, 3, 1, 4)
GTSRB_TRAINING = r"(Final_Training/Images|GTSRB/Training)/\d+/[^/\n]*"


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


def _matching(files: Sequence[str], pattern: str) -> list[Path]:
    return [Path(path) for path in files if re.fullmatch(pattern, os.path.basename(path))]


def _content(files: Sequence[str], name: str, pattern: str | None = None) -> bytes:
    """A file's bytes. Downloads often hold it twice, packed and not, but the copies must agree."""
    paths = _matching(files, pattern or re.escape(name))
    contents = {
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        for path in paths
    }
    if not contents:
        raise InputError(f"{name} is missing")
    if len(contents) > 1:
        raise InputError(f"it holds different files named {name}; name the folder of one data set")
    return contents.pop()


def _read_idx(files: Sequence[str], name: str) -> NDArray[np.uint8]:
    content = _content(files, name, name.replace("-idx", "[-.]idx") + r"(\.gz)?")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _is_fashion(labels: NDArray[np.uint8], path: Path) -> bool:
    """The first labels tell the official files apart; for others, the nearest telling folder."""
    if (first := tuple(labels[:10])) in (FIRST_FASHION_LABELS, FIRST_MNIST_LABELS):
        return first == FIRST_FASHION_LABELS
    folders = (folder.name.lower() for folder in path.parents)
    telling = next((name for name in folders if "mnist" in name or name == "fashion"), "")
    return "fashion" in telling or telling == "fmnist"


def read_mnist(files: Sequence[str]) -> Listing:
    """MNIST, KMNIST and Fashion-MNIST share their format and their file names."""
    parts = ["train", "t10k"] if _matching(files, "t10k-.*-ubyte.*") else ["train"]
    labels = {part: _read_idx(files, f"{part}-labels-idx1-ubyte") for part in parts}
    fashion = _is_fashion(labels["train"], _matching(files, MNIST_IMAGES)[0])
    classes = FASHION_CLASSES if fashion else DIGITS

    def records() -> Iterator[Record]:
        for part in parts:
            images = _read_idx(files, f"{part}-images-idx3-ubyte")
            yield from _records(images, labels[part], classes, test=part == "t10k")

    return Listing(records(), classes, "fashion-mnist" if fashion else "", 28)


def _scan_pickle(content: bytes) -> tuple[bytes, list[int]]:
    """Pixels and labels from a pickled batch's opcodes, none of which is run."""
    pixels, labels, key = b"", [], b""
    for opcode, value, _ in pickletools.genops(content):
        if isinstance(value, str | bytes | bytearray):
            key = value.encode("latin-1") if isinstance(value, str) else bytes(value)
            pixels = max(pixels, key, key=len)
        elif key == b"labels" and opcode.name == "BININT1" and isinstance(value, int):
            labels.append(value)
    return pixels, labels


def read_cifar10(files: Sequence[str]) -> Listing:
    suffix = ".bin" if _matching(files, r"data_batch_1\.bin") else ""
    has_test = _matching(files, f"test_batch{suffix}")

    def records() -> Iterator[Record]:
        for batch in CIFAR_BATCHES if has_test else CIFAR_BATCHES[:-1]:
            content = _content(files, batch + suffix)
            if suffix:
                rows = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
                pixels, labels = rows[:, 1:].tobytes(), rows[:, 0].tolist()
            else:
                pixels, labels = _scan_pickle(content)
            images = np.frombuffer(pixels, np.uint8).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            yield from _records(images, labels, CIFAR_CLASSES, test=batch == "test_batch")

    return Listing(records(), CIFAR_CLASSES, "cifar10", 32)


def read_svhn(files: Sequence[str]) -> Listing:
    from scipy.io import loadmat

    def records() -> Iterator[Record]:
        for part in ("train", "test") if _matching(files, r"test_32x32\.mat") else ("train",):
            stored = loadmat(io.BytesIO(_content(files, f"{part}_32x32.mat")))
            images, labels = stored["X"].transpose(3, 0, 1, 2), stored["y"].ravel() % 10
            yield from _records(images, labels.astype(int), DIGITS, test=part == "test")

    return Listing(records(), DIGITS, "svhn", 32)


def read_gtsrb(files: Sequence[str]) -> Listing:
    """Whole images, without cropping to the annotated box."""
    images = [path for path in files if path.endswith(".ppm")] or filter(is_image, files)
    folders: dict[Path, list[Path]] = {}
    test = []
    for path in map(Path, images):
        if path.parts[-3:-1] == ("Final_Test", "Images"):
            test.append(path)
        elif re.search(f"/{GTSRB_TRAINING}$", path.as_posix()):
            folders.setdefault(path.parents[1], []).append(path)
    # `Training` is the earlier and smaller edition of `Final_Training`.
    train = max(folders.values(), key=len, default=[])
    if not train:
        raise InputError("GTSRB's training images are missing; name the folder that holds them")
    records = [Record(path, f"{int(path.parent.name):02}") for path in train]
    if not test:
        warning = "GTSRB's test part is missing, and the training images come in runs of near "
        warning += "copies, so accuracy on a random share of them is too high."
        return Listing(records, name="gtsrb", size=32, warnings=[warning])
    if not _matching(files, "GT-final_test.csv"):
        raise InputError(
            "GT-final_test.csv, which labels GTSRB's test images, is missing; put it in this "
            "folder, or name a folder above that holds it"
        )
    rows = csv.DictReader(_content(files, "GT-final_test.csv").decode().splitlines(), delimiter=";")
    truth = {Path(row["Filename"]).stem: int(row["ClassId"]) for row in rows}
    records += [Record(path, f"{truth[path.stem]:02}", test=True) for path in test]
    return Listing(records, name="gtsrb", size=32)


def read_kaggle_gtsrb(files: Sequence[str]) -> Listing:
    """Train.csv and Test.csv list the images; `Meta` holds drawings of the signs."""
    folder = _matching(files, r"Meta\.csv")[0].parent
    records = [
        Record(folder / row["Path"], f"{int(row['ClassId']):02}", name == "Test.csv")
        for name in ("Train.csv", "Test.csv")
        for row in csv.DictReader(_content(files, name).decode().splitlines())
    ]
    return Listing(records, name="gtsrb", size=32)


@dataclass(frozen=True)
class Official:
    marker: str  # Matches the end of a path that only this data set has, in a list of one a line.
    read: Callable[[Sequence[str]], Listing]
    packed: bool = True  # Whether its images lie inside a few files.


FORMATS: Mapping[str, Official] = {
    "mnist": Official(MNIST_IMAGES, read_mnist),
    "cifar10": Official(r"data_batch_1(\.bin)?", read_cifar10),
    "svhn": Official(r"train_32x32\.mat", read_svhn),
    "gtsrb": Official(rf"({GTSRB_TRAINING}|Final_Test/Images/[^/\n]*)", read_gtsrb, packed=False),
    "Kaggle's gtsrb": Official(
        r"Meta\.csv\n(?s:.*)/Test\.csv\n(?s:.*)/Train\.csv", read_kaggle_gtsrb, packed=False
    ),
}


def recognise(root: Path, files: Sequence[str]) -> Official | None:
    below = "\n".join(path[len(str(root)) :] for path in files).replace(os.sep, "/")
    found = [name for name, known in FORMATS.items() if re.search(f"/{known.marker}$", below, re.M)]
    if len(found) > 1:
        raise InputError(f"it holds both {found[0]} and {found[1]}; name the folder of one")
    if found and FORMATS[found[0]].packed and sum(map(is_image, files)) > MOST_ILLUSTRATIONS:
        raise InputError(f"it holds both {found[0]} and image files; name the folder of one")
    return FORMATS[found[0]] if found else None
