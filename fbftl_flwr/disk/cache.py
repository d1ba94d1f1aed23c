"""Costly results on disk, each under a digest of everything that decides it."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from fbftl_flwr.disk import eviction, leases
from fbftl_flwr.disk.files import DamagedFileError, read_arrays, write_arrays
from fbftl_flwr.disk.hashing import Arrays, digest_of

log = logging.getLogger(__name__)

KINDS = ("data", "pretrained", "received", "embeddings", "triggers", "twins", "downloads")

# Users may keep files of their own in these folders, so only names like ours are ever deleted.
OUR_NAME = re.compile(
    r"\.?[0-9a-f]{64}\.(safetensors|pixels|unpacked|unpacking-\w+|lock|size)(\.[0-9a-f]{8}\.tmp)?"
)
DOWNLOAD_MARK = ".downloaded"
# Measuring the cache takes a while, so a process does it once it has written this share of the
# limit, or at its first write after this many seconds.
TRIM_SHARE, TRIM_SECONDS = 0.01, 60

Fetcher = Callable[[str, str, Callable[[], Arrays]], Arrays]

_shared: dict[str, Fetcher | None] = {}
_since_trim: dict[Path, tuple[float, int]] = {}  # When it was, and the bytes written since.
_audits: list[None] = []  # One item for each audit that runs in this process.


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
    _use(kind, key)
    try:
        return read_arrays(entry(kind, key))[0]
    except DamagedFileError as error:
        log.warning("%s and will be rebuilt", error)
    except OSError:
        pass
    return None


def save(kind: str, key: str, arrays: Arrays) -> None:
    """Keep a result if the disk allows; the run has it in memory either way."""
    _use(kind, key)
    try:
        folder(kind)
        write_arrays(entry(kind, key), arrays, durable=False, private=True)
    except OSError as error:
        log.warning("Could not write to the cache in %s: %s", root(), error.strerror)
    _trim_if_due(sum(array.nbytes for array in arrays.values()))


def discard(kind: str, key: str) -> None:
    with suppress(OSError):
        entry(kind, key).unlink()


@contextmanager
def locked(kind: str, key: str) -> Iterator[None]:
    """Wait for any thread or process that is making the same entry."""
    with ExitStack() as stack:
        with suppress(OSError):  # A cache that cannot be written has no writers to wait for.
            stack.enter_context(FileLock(eviction.lock_file(folder(kind), key)))
        _use(kind, key)
        yield


@contextmanager
def released_afterwards() -> Iterator[None]:
    """What a process uses is safe from the limit until it ends or leaves its last such block."""
    _audits.append(None)
    try:
        yield
    finally:
        _audits.pop()
        if not _audits:
            with suppress(OSError):
                leases.release_all()


def _use(kind: str, key: str) -> None:
    eviction.limit()  # A mistyped limit is refused before anything is computed.
    with suppress(OSError):
        leases.take(root(), key)
    for suffix in (".safetensors", ".unpacked"):
        with suppress(OSError):
            os.utime(entry(kind, key).with_suffix(suffix))


def _trim_if_due(added: int) -> None:
    now = time.monotonic()
    last, written = _since_trim.get(root(), (now - TRIM_SECONDS - 1, 0))
    _since_trim[root()] = last, written + added
    if now - last > TRIM_SECONDS or written + added >= TRIM_SHARE * eviction.limit():
        _since_trim[root()] = now, 0
        rebuilt = [kind for kind in KINDS if kind != "downloads"]
        with suppress(OSError):
            eviction.trim(root(), [path for kind in rebuilt for path in _our_paths(kind)])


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
    return sum(map(eviction.size_of, _our_paths(kind)))


def clear(kind: str) -> None:
    for path in _our_paths(kind):
        eviction.remove(path)
    leases.taken(root())  # Removes what killed processes left.
    for emptied in (kind, leases.FOLDER):
        with suppress(OSError):  # It stays if anything is left in it.
            (root() / emptied).rmdir()


def _our_paths(kind: str) -> list[Path]:
    paths = [path for path in (root() / kind).glob("*") if OUR_NAME.fullmatch(path.name)]
    for mark in (root() / kind).glob(f"*/.*{DOWNLOAD_MARK}"):
        paths += [mark.with_name(mark.name[1:].removesuffix(DOWNLOAD_MARK)), mark]
    return paths
