"""NumPy `.npz` files, read one image at a time so that they may exceed memory."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from fbftl_flwr.data.columns import find_columns, label_text
from fbftl_flwr.data.decode import check_pixel_count
from fbftl_flwr.data.records import PART_NAMES, Listing, Record, test_part
from fbftl_flwr.errors import InputError


def read_npz(path: Path) -> Listing:
    return Listing(_records(path))


def _records(path: Path) -> Iterator[Record]:
    with np.load(path, allow_pickle=False) as stored:
        parts = _arrays_by_part(stored.files)
        held_out = test_part(parts)
        for part, names in parts.items():
            labels = stored[names["label"]]
            labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
            if labels.ndim != 1:
                raise InputError(f"{names['label']} must hold one label for each image")
            has_owners = "client" in names and part != held_out
            owners = stored[names["client"]] if has_owners else [""] * len(labels)
            images = _images(stored, names["image"], len(labels))
            for image, label, owner in zip(images, labels, owners, strict=True):
                yield Record(image, label_text(label), part == held_out, label_text(owner))


def _arrays_by_part(names: list[str]) -> dict[str, dict[str, str]]:
    """Sort names such as `x_train`, `test_images` and `labels` by part and role."""
    parts: dict[str, dict[str, str]] = {}
    for name in names:
        words = re.split(r"[_-]", name.lower())
        part = next((PART_NAMES[word] for word in words if word in PART_NAMES), "train")
        for role in find_columns(["".join(word for word in words if word not in PART_NAMES)]):
            parts.setdefault(part, {})[role] = name
    if not parts or not all({"image", "label"} <= roles.keys() for roles in parts.values()):
        raise InputError(f"expected arrays x and y, or x_train, y_train, x_test, y_test: {names}")
    return parts


def _images(stored: NpzFile[Any], name: str, count: int) -> Iterator[NDArray[Any]]:
    with stored.zip.open(f"{name}.npy") as stream:  # type: ignore[union-attr]
        old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
        if len(shape) not in (3, 4) or shape[0] != count or dtype.kind not in "uif":
            raise InputError(f"{name} must be {count} numeric images, but is {dtype} {shape}")
        check_pixel_count(math.prod(sorted(shape[1:])[-2:]))
        if fortran_order:  # Its images are interleaved on disk.
            yield from map(_eight_bit, stored[name])
            return
        for _ in range(count):
            content = stream.read(math.prod(shape[1:]) * dtype.itemsize)
            yield _eight_bit(np.frombuffer(content, dtype).reshape(shape[1:]))


def _eight_bit(image: NDArray[Any]) -> NDArray[np.uint8]:
    if image.ndim == 3 and image.shape[2] > 4:
        image = image.transpose(1, 2, 0)
    if image.shape[2:] == (1,):
        image = image[:, :, 0]
    if image.dtype == np.uint16:
        image = image >> 8
    elif image.dtype != np.uint8:
        top = 1 if image.dtype.kind == "f" else 255
        if not (image.min() >= 0 and image.max() <= top):
            raise InputError(f"{image.dtype} pixels must lie in [0, {top}]; save them as uint8")
        image = np.rint(image * (255 / top))
    return image.astype(np.uint8)
