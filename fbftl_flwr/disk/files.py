"""Writes that either finish or leave the old file as it was."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fbftl_flwr.disk.hashing import Arrays, digest_arrays, digest_of


class DamagedFileError(OSError):
    """A file of arrays that is cut short or fails its checksum."""


@contextmanager
def atomic_writer(
    path: Path, *, durable: bool = True, private: bool = False
) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename. Checksummed caches skip the flush to disk."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("wb") as stream:
            if private:
                temporary.chmod(0o600)
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, *, durable: bool = True) -> None:
    with atomic_writer(path, durable=durable) as stream:
        stream.write(content)


def write_json(path: Path, value: object) -> None:
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
    write_bytes(path, f"{text}\n".encode())


def write_arrays(
    path: Path,
    arrays: Arrays,
    notes: Mapping[str, str] | None = None,
    *,
    durable: bool = True,
    private: bool = False,
) -> None:
    """Save as safetensors, with the key order and a checksum in the metadata."""
    metadata = {**(notes or {}), "order": json.dumps(list(arrays))}
    metadata["checksum"] = digest_of(digest_arrays(arrays), metadata)
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with atomic_writer(path, durable=durable, private=private) as stream:
        stream.write(safetensors.numpy.save(contiguous, metadata))


def read_arrays(path: Path) -> tuple[Arrays, dict[str, str]]:
    """The arrays and notes that `write_arrays` saved."""
    try:
        with safe_open(path, framework="np") as stored:
            metadata = dict(stored.metadata() or {})
            arrays = {name: stored.get_tensor(name) for name in json.loads(metadata["order"])}
    except (SafetensorError, KeyError, ValueError) as error:
        raise DamagedFileError(f"{path} is damaged") from error
    if metadata.pop("checksum", None) != digest_of(digest_arrays(arrays), metadata):
        raise DamagedFileError(f"{path} is damaged")
    return arrays, metadata


def text_to_array(value: object) -> "np.ndarray[tuple[int], np.dtype[np.uint8]]":
    """JSON as bytes, so that it can travel among arrays."""
    return np.frombuffer(json.dumps(value).encode(), dtype=np.uint8)
