"""Which cache entries running processes use, so that no other process removes them.

A process lists its keys in a file, and holds a lock that ends with it, however it ends.
"""

import secrets
import threading
from pathlib import Path

from filelock import FileLock, Timeout

FOLDER = ".in-use"

_held: dict[Path, tuple[FileLock, set[str]]] = {}
_changing = threading.Lock()


def take(root: Path, key: str) -> None:
    with _changing:
        if root not in _held:
            (root / FOLDER).mkdir(mode=0o700, parents=True, exist_ok=True)
            own = FileLock(root / FOLDER / f".{secrets.token_hex(8)}.lock", thread_local=False)
            own.acquire()
            _held[root] = own, set()
        lock, keys = _held[root]
        if key not in keys:
            with _list_of(Path(lock.lock_file)).open("a") as stream:
                stream.write(f"{key}\n")
            keys.add(key)


def release_all() -> None:
    with _changing:
        for lock, _ in _held.values():
            lock.release()
            _remove(Path(lock.lock_file))
        _held.clear()


def taken(root: Path) -> set[str]:
    """The keys of every live process. The lists of dead ones are removed."""
    with _changing:
        keys = set(_held[root][1]) if root in _held else set()
        own = _held[root][0].lock_file if root in _held else None
    for listed in (root / FOLDER).glob(".*.keys"):
        if str(lock := listed.with_suffix(".lock")) == own:
            continue
        try:
            with FileLock(lock, timeout=0):
                pass
            _remove(lock)
        except Timeout:
            keys.update(listed.read_text().split())
    return keys


def _list_of(lock: Path) -> Path:
    return lock.with_suffix(".keys")


def _remove(lock: Path) -> None:
    _list_of(lock).unlink(missing_ok=True)
    lock.unlink(missing_ok=True)
