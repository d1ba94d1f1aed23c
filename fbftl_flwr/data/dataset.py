"""Decoded data sets, kept in the cache and read through a memory map.

Images are ordered by class and content, so file names and storage formats change no result.
"""

import errno
import hashlib
import json
import math
import mmap
import re
import secrets
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fbftl_flwr.data.decode import ScaleNeededError, decode, value_range
from fbftl_flwr.data.records import ImageSource, Listing, Record
from fbftl_flwr.data.scale import Scale, common_scale
from fbftl_flwr.data.scan import fingerprint as file_fingerprint
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest
from fbftl_flwr.disk.files import atomic_writer, text_to_array
from fbftl_flwr.disk.hashing import Arrays, digest_arrays, digest_of
from fbftl_flwr.images.framing import STRETCH, Framing
from fbftl_flwr.images.samples import ImageStore, Samples
from fbftl_flwr.runtime.cores import core_count
from fbftl_flwr.runtime.errors import InputError, RunError, brief
from fbftl_flwr.runtime.progress import track
from fbftl_flwr.runtime.seeding import derive_rng

DEFAULT_SIZE = 32
# Below this size, decoding is mostly Python, and threads only fight over the interpreter.
THREADED_BYTES = 20_000

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class MappedImages:
    """RGB images in a file; only the pages being read count as this process's memory."""

    memory: mmap.mmap
    rows: NDArray[np.int64]
    shape: tuple[int, ...]
    digest: str

    @property
    def nbytes(self) -> int:
        return len(self.rows) * math.prod(self.shape)

    def read(self, ids: Tensor) -> Tensor:
        stored = np.frombuffer(self.memory, np.uint8).reshape(-1, 3, *self.shape[1:])
        images = torch.from_numpy(stored[self.rows[ids.numpy()], : self.shape[0]])
        _release(self.memory)
        return images


@dataclass(frozen=True, eq=False)
class Dataset:
    images: ImageStore  # Or texts.
    labels: Tensor
    is_test: Tensor
    owners: Tensor
    classes: tuple[str, ...]
    owner_names: tuple[str, ...]
    name: str
    hashes: NDArray[np.uint64]  # Of each image's decoded pixels.
    warnings: tuple[str, ...] = ()  # What was skipped or assumed in reading it.

    @property
    def samples(self) -> Samples:
        return Samples(self.images, torch.arange(len(self.labels)), self.labels)

    @property
    def digest(self) -> str:
        columns = {"labels": self.labels.numpy(), "is_test": self.is_test.numpy()}
        return digest_of(self.images.digest, digest_arrays(columns))

    def training_part(self, seed: int) -> Samples:
        """Every image outside a test part, shuffled."""
        samples = self.samples[~self.is_test]
        return samples[torch.from_numpy(derive_rng(seed, "split").permutation(len(samples)))]

    def conformed(self, classes: Sequence[str], channels: int, key: str) -> "Dataset":
        """This data in another data set's label order and channels."""
        if unknown := [name for name in self.classes if name not in classes]:
            raise InputError(
                f"{key}: class {unknown[0]!r} is not among the federation's: {brief(list(classes))}"
            )
        if channels < self.images.shape[0]:
            raise InputError(f"{key}: these images are in colour and the federation's are grey")
        shape = (channels, *self.images.shape[1:])
        digest = digest_of(self.images.digest, shape)
        images = self.images
        if isinstance(images, MappedImages) and shape != images.shape:
            images = replace(images, shape=shape, digest=digest)
        labels = torch.tensor([classes.index(name) for name in self.classes])[self.labels]
        return replace(self, images=images, labels=labels, classes=tuple(classes))


class Entry(NamedTuple):
    """What the index keeps of a record."""

    hash: bytes
    label: str
    is_test: bool
    owner: str

    @classmethod
    def of(cls, record: Record, content: bytes | memoryview) -> "Entry":
        label, owner = normalised_name(record.label), normalised_name(record.owner)
        return cls(hashlib.sha256(content).digest()[:8], label, record.test, owner)


def normalised_name(name: str) -> str:
    """macOS stores accents decomposed, and the same name must be the same class."""
    return unicodedata.normalize("NFKC", name).strip()


def sorted_names(names: Iterable[str]) -> list[str]:
    """Alphabetical order, or numeric order when every name is a whole number."""
    ordered = sorted(set(names))
    if all(re.fullmatch(r"-?\d+", name) for name in ordered):
        ordered.sort(key=int)
    return ordered


def open_dataset(
    fingerprint: str,
    read: Callable[[], Listing],
    size: int | None,
    fallback_size: int | None,
    framing: Framing,
) -> Dataset:
    """Open the cached copy, decoding first if it is absent or damaged."""
    # Images are read from the file, so code that cannot be digested gets one that is never reused.
    code = code_digest(f"{__package__}.sources") or secrets.token_hex()
    key = digest_of(code, fingerprint, size, fallback_size, framing)
    with cache.locked("data", key):
        path = cache.entry("data", key).with_suffix(".pixels")
        index = cache.load("data", key)
        if index is None or not _is_current(index) or not _intact(path, int(index["checksum"])):
            listing = read()
            if listing.size and size in (None, listing.size):  # Small published images stay whole.
                framing = STRETCH
            elif size and fallback_size and size < fallback_size:  # So does a local copy of them.
                framing = framing._replace(margin=1.0)
            size = size or listing.size or fallback_size or DEFAULT_SIZE
            try:
                index = _decode_all(listing, size, path, None, framing)
            except ScaleNeededError:
                ranges = _each_image(read().records, value_range, size, "Measuring images")
                scale = common_scale([found for _, found in ranges if found])
                index = _decode_all(read(), size, path, scale, framing)
            cache.save("data", key, index)
        memory = _map(path)
    return indexed_dataset(index, partial(MappedImages, memory))


def indexed_dataset(index: Arrays, store: Callable[..., ImageStore]) -> Dataset:
    """`store` takes the stored row of each sample, their shape and their digest."""
    about = json.loads(index["about"].tobytes())
    shape = tuple(about["shape"])
    digest = digest_of(digest_arrays({"hashes": index["hashes"]}), shape)
    return Dataset(
        store(index["rows"], shape, digest),
        labels=torch.tensor(index["labels"]),
        is_test=torch.tensor(index["is_test"]),
        owners=torch.tensor(index["owners"]),
        classes=tuple(about["classes"]),
        owner_names=tuple(about["owners"]),
        name=about["name"],
        hashes=index["hashes"],
        warnings=tuple(about["warnings"]),
    )


def _is_current(index: Arrays) -> bool:
    """Whether the images that a table points to are still those that were decoded."""
    about = json.loads(index["about"].tobytes())
    try:
        return bool(file_fingerprint(about["linked_files"]) == about["linked_fingerprint"])
    except FileNotFoundError:
        return False


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def _release(memory: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_DONTNEED"):
        memory.madvise(mmap.MADV_DONTNEED)


def _intact(path: Path, expected: int) -> bool:
    if not path.is_file():
        return False
    checksum = 0
    with path.open("rb") as stream:
        while block := stream.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum == expected


def _one_image(work: Callable[[ImageSource], T], numbered: tuple[int, Record]) -> tuple[Record, T]:
    number, record = numbered
    try:
        return record, work(record.image)
    except (ScaleNeededError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        name = record.image if isinstance(record.image, Path) else f"number {number}"
        raise InputError(f"cannot read image {name}: {brief(error)}") from error


def _is_large(record: Record) -> bool:
    if isinstance(record.image, Path):
        return record.image.is_file() and record.image.stat().st_size > THREADED_BYTES
    return memoryview(record.image).nbytes > THREADED_BYTES  # type: ignore[arg-type]


def _each_image(
    records: Iterable[Record], work: Callable[[ImageSource], T], size: int, title: str
) -> Iterator[tuple[Record, T]]:
    numbered = enumerate(track(records, None, title), start=1)
    with ThreadPoolExecutor(core_count()) as pool:
        while group := list(islice(numbered, 128)):
            mapper = pool.map if size > 64 or _is_large(group[0][1]) else map
            yield from mapper(partial(_one_image, work), group)


def _decode_all(
    listing: Listing, size: int, path: Path, scale: Scale | None, framing: Framing
) -> Arrays:
    entries, checksum, grey = [], 0, True
    linked_fingerprint = file_fingerprint(listing.linked_files)  # Before any can change.
    work = partial(decode, size=size, scale=scale, framing=framing)
    try:
        cache.folder("data")
        with atomic_writer(path, durable=False, private=True) as stream:
            for record, pixels in _each_image(listing.records, work, size, "Reading images"):
                stream.write(pixels.data)
                checksum = zlib.crc32(pixels.data, checksum)
                grey = grey and pixels[0].tobytes() == pixels[1].tobytes() == pixels[2].tobytes()
                entries.append(Entry.of(record, pixels.data))
            if not entries:
                raise InputError("it holds no images")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise
        raise RunError(
            f"Cannot write to {path.parent}: {error.strerror}; set FBFTL_CACHE"
        ) from error
    about = {
        "shape": [1 if grey else 3, size, size],
        "warnings": [*listing.warnings, *(scale.warnings if scale else ())],
        "linked_files": listing.linked_files,
        "linked_fingerprint": linked_fingerprint,
    }
    return index_of(entries, listing, about) | {"checksum": np.array(checksum)}


def index_of(entries: Sequence[Entry], listing: Listing, about: dict[str, object]) -> Arrays:
    hashes, labels, is_test, owners = zip(*entries, strict=True)
    classes = list(listing.classes) or sorted_names(labels)
    _refuse_two_spellings(classes)
    owner_names = sorted_names(owners)
    columns: Arrays = {
        "owners": _positions(owners, owner_names),
        "hashes": np.frombuffer(b"".join(hashes), "<u8"),
        "labels": _positions(labels, classes),
        "is_test": np.array(is_test),
    }
    rows = np.lexsort(list(columns.values()))
    about = about | {"classes": classes, "owners": owner_names, "name": listing.name}
    ordered = {name: column[rows] for name, column in columns.items()}
    return ordered | {"rows": rows, "about": text_to_array(about)}


def _refuse_two_spellings(classes: Sequence[str]) -> None:
    """Single letters may differ by case alone, as in a data set of handwriting."""
    seen: dict[str, str] = {}
    for name in classes:
        plain = str(int(name)) if name.isdecimal() else name.casefold() if name[1:] else name
        if (other := seen.setdefault(plain, name)) != name:
            raise InputError(f"classes {other!r} and {name!r} look like one; spell them alike")


def _positions(values: Sequence[str], names: Sequence[str]) -> NDArray[np.int64]:
    position = {name: index for index, name in enumerate(names)}
    return np.array([position[value] for value in values], dtype=np.int64)
