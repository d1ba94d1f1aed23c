"""NumPy `.npz` files, read one image at a time so that they may exceed memory."""

import math
import re
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fbftl_flwr.data.columns import ALIASES, Columns, candidates, named_for
from fbftl_flwr.data.decode import check_pixel_count
from fbftl_flwr.data.image_files import ImageFiles
from fbftl_flwr.data.records import PART_NAMES, Listing
from fbftl_flwr.data.tables import Table, read_tables
from fbftl_flwr.runtime.errors import InputError

Shapes = dict[str, tuple[int, ...]]


def read_npz(path: Path, columns: Columns) -> Listing:
    with ZipFile(path) as archive:
        shapes = {}
        for name in archive.namelist():
            with archive.open(name) as stream:
                shapes[name.removesuffix(".npy")] = _header(stream)[0]
    parts = _arrays_by_part(shapes)
    # `x_train` names the column `x` of every part.
    columns = Columns(*(name and _part_and_column(name, parts)[1] for name in columns))
    tables = [_table(path, part, arrays, shapes, columns) for part, arrays in parts.items()]
    return read_tables(tables, columns)


def _part_and_column(name: str, parts: Collection[str]) -> tuple[str, str]:
    """Split names such as `x_train` and `test_images`; the others belong to the training part."""
    words = re.split(r"[_-]", name.lower())
    part = next((PART_NAMES[word] for word in words if word in PART_NAMES), None)
    if part is None or part not in parts or words[0] == "is":
        return "train", name
    return part, "_".join(word for word in words if word not in PART_NAMES)


def _arrays_by_part(shapes: Shapes) -> dict[str, dict[str, str]]:
    stacks = [name for name, shape in shapes.items() if len(shape) > 2]
    present = {_part_and_column(name, PART_NAMES.values())[0] for name in stacks}
    parts: dict[str, dict[str, str]] = {part: {} for part in sorted(present)}
    for name in shapes:
        part, column = _part_and_column(name, present)
        if part in parts and parts[part].setdefault(column, name) != name:
            raise InputError(f"arrays {parts[part][column]} and {name} mean the same; remove one")
        if part in parts and column == name and re.search(r"(test|val\w*)_i(dx|nd|ds)", name):
            raise InputError(f"array {name} lists a part by index; save x_test and y_test instead")
    if not parts:
        raise InputError(f"it has no array of images, shaped (count, height, width): {shapes}")
    return parts


def _table(
    path: Path, part: str, arrays: dict[str, str], shapes: Shapes, columns: Columns
) -> Table:
    names = list(arrays)
    if not (labels := candidates("label", names, columns)):
        raise InputError(
            "expected arrays x and y, or x_train, y_train, x_test, y_test; or set "
            f"data.label_column to one of {list(shapes)}"
        )
    count = math.prod(shapes[arrays[labels[0]]][:1])
    wanted = {name for role in ALIASES for name in named_for(role, names, columns)}
    values, embedded = {}, {}
    with np.load(path, allow_pickle=False) as stored:
        for column, name in arrays.items():
            if len(shapes[name]) > 2:
                embedded[column] = partial(_images, path, name, count)
            elif shapes[name] in ((count,), (count, 1)):
                try:
                    values[column] = stored[name].ravel().tolist()
                except ValueError:  # It is pickled, which matters only if it is needed.
                    if column in wanted:
                        raise
    return Table(names, values, ImageFiles(path.parent), _row_name, embedded, part=part)


def _row_name(number: int) -> str:
    return f"index {number}"


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    old = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)


def _images(path: Path, name: str, count: int) -> Iterator[NDArray[Any]]:
    with ZipFile(path) as archive, archive.open(f"{name}.npy") as stream:
        shape, fortran_order, dtype = _header(stream)
        if len(shape) not in (3, 4) or shape[0] != count or dtype.kind not in "uif":
            raise InputError(f"{name} must be {count} numeric images, but is {dtype} {shape}")
        check_pixel_count(math.prod(sorted(shape[1:])[-2:]))
        if fortran_order:  # Its images are interleaved on disk.
            whole = np.frombuffer(stream.read(), dtype).reshape(shape, order="F")
            yield from map(_channels_last, whole)
            return
        for _ in range(count):
            content = stream.read(math.prod(shape[1:]) * dtype.itemsize)
            yield _channels_last(np.frombuffer(content, dtype).reshape(shape[1:]))


def _channels_last(image: NDArray[Any]) -> NDArray[Any]:
    if image.ndim == 3 and image.shape[2] > 4:
        image = image.transpose(1, 2, 0)
    if image.shape[2:] == (2,):  # Pillow would take the second channel for transparency.
        raise InputError("its images have two channels; save them with one or three")
    return np.ascontiguousarray(image[:, :, 0] if image.shape[2:] == (1,) else image)
