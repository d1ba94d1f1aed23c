"""Costly results on disk, each under a digest of everything that decides it."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from fbftl_flwr.disk.files import DamagedFileError, read_arrays, write_arrays
from fbftl_flwr.disk.hashing import Arrays, digest_of

log = logging.getLogger(__name__)

KINDS = ("data", "pretrained", "received", "embeddings", "triggers", "twins", "downloads")

# Users may keep files of their own in these folders, so only names like ours are ever deleted.
OUR_NAME = re.compile(
    r"\.?[0-9a-f]{64}\.(safetensors|pixels|unpacked|unpacking-\w+|lock)(\.[0-9a-f]{8}\.tmp)?"
)
DOWNLOAD_MARK = ".downloaded"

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
        write_arrays(entry(kind, key), arrays, durable=False, private=True)
    except OSError as error:
        log.warning("Could not write to the cache in %s: %s", root(), error.strerror)


@contextmanager
def locked(kind: str, key: str) -> Iterator[None]:
    """Wait for any thread or process that is making the same entry."""
    with ExitStack() as stack:
        with suppress(OSError):  # A cache that cannot be written has no writers to wait for.
            stack.enter_context(FileLock(folder(kind) / f".{key}.lock"))
        yield


def key_of(*parts: object) -> str | None:
    """No key if any part is None, which stands for something that could not be digested."""
    return None if any(part is None for part in parts) else digest_of(*parts)


def fetch(kind: str, key: str | None, compute: Callable[[], Arrays]) -> Arrays:
    """Load an entry, or compute it exactly once however many callers ask. No key, no entry."""
    if key is None:
        return compute()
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


def mark_downloaded(path: Path) -> None:
    """Tell a file that we fetched from one that a user put in its place."""
    path.with_name(f".{path.name}{DOWNLOAD_MARK}").touch()


def usage(kind: str) -> int:
    """Bytes that one kind of entry takes."""
    paths = [inner for path in _our_paths(kind) for inner in (path, *path.rglob("*"))]
    return sum(path.stat().st_size for path in paths if path.is_file())


def clear(kind: str) -> None:
    for path in _our_paths(kind):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    with suppress(OSError):  # It stays if anything is left in it.
        (root() / kind).rmdir()


def _our_paths(kind: str) -> list[Path]:
    paths = [path for path in (root() / kind).glob("*") if OUR_NAME.fullmatch(path.name)]
    for mark in (root() / kind).glob(f"*/.*{DOWNLOAD_MARK}"):
        paths += [mark.with_name(mark.name[1:].removesuffix(DOWNLOAD_MARK)), mark]
    return paths
