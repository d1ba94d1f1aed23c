"""Costly results on disk, each under a digest of everything that decides it."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from fbftl_flwr.files import DamagedFileError, read_arrays, write_arrays
from fbftl_flwr.hashing import Arrays

log = logging.getLogger(__name__)

KINDS = ("data", "pretrained", "received", "embeddings", "triggers", "twins", "downloads")

Fetcher = Callable[[str, str, Callable[[], Arrays]], Arrays]

_shared: dict[str, Fetcher | None] = {}


def root() -> Path:
    chosen = os.environ.get("FBFTL_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("fbftl-flwr")


def folder(kind: str) -> Path:
    """The folder for one kind of entry, private since it holds copies of users' data."""
    path = root() / kind
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def entry(kind: str, key: str) -> Path:
    return root() / kind / f"{key}.safetensors"


def load(kind: str, key: str) -> Arrays | None:
    try:
        return read_arrays(entry(kind, key))[0]
    except DamagedFileError as error:
        log.warning("%s and will be rebuilt", error)
    except OSError:
        pass
    return None


def save(kind: str, key: str, arrays: Arrays) -> None:
    """Keep a result if the disk allows; the run has it in memory either way."""
    try:
        folder(kind)
        write_arrays(entry(kind, key), arrays, durable=False)
    except OSError as error:
        log.warning("Could not write to the cache in %s: %s", root(), error.strerror)


@contextmanager
def locked(kind: str, key: str) -> Iterator[None]:
    """Wait for any thread or process that is making the same entry."""
    with ExitStack() as stack:
        with suppress(OSError):  # A cache that cannot be written has no writers to wait for.
            stack.enter_context(FileLock(folder(kind) / f".{key}.lock"))
        yield


def fetch(kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Load an entry, or compute it exactly once however many callers ask."""
    with locked(kind, key):
        arrays = load(kind, key)
        if arrays is None:
            share = _shared.get("fetch")
            arrays = compute() if share is None else share(kind, key, compute)
            save(kind, key, arrays)
    return arrays


def share_through(fetcher: Fetcher | None) -> None:
    """Have this process ask `fetcher` for what its own folder lacks, as a cluster's nodes do."""
    _shared["fetch"] = fetcher


def usage(kind: str) -> int:
    """Bytes that one kind of entry takes."""
    return sum(path.stat().st_size for path in (root() / kind).rglob("*") if path.is_file())


def clear(kind: str) -> None:
    if (root() / kind).exists():
        shutil.rmtree(root() / kind)
