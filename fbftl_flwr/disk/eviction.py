"""Keeping the cache within its limit, by removing what was used longest ago."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from fbftl_flwr.disk import leases
from fbftl_flwr.runtime.errors import InputError

LIMIT_VARIABLE, DEFAULT_GB = "FBFTL_CACHE_GB", 20


def limit() -> float:
    """In bytes."""
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or str(DEFAULT_GB)
    try:
        gigabytes = float(text.upper().removesuffix("B").removesuffix("G"))
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise InputError(f"{LIMIT_VARIABLE}: {text!r} is not a number of gigabytes, such as 50")
    return gigabytes * 2**30


def lock_file(folder: Path, key: str) -> Path:
    return folder / f".{key}.lock"


def trim(root: Path, paths: Iterable[Path]) -> None:
    """The paths that share a key go together, and never while a running process uses them."""
    entries: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for path in paths:
        if path.suffix != ".lock":
            entries[path.parent, path.name.lstrip(".").partition(".")[0]].append(path)
    used = {entry: _last_use(own) for entry, own in entries.items()}
    sizes = {entry: sum(map(size_of, own)) for entry, own in entries.items()}
    excess, taken = sum(sizes.values()) - limit(), leases.taken(root)
    for entry in sorted(entries, key=used.__getitem__):
        if excess <= 0:
            return
        if entry[1] in taken:
            continue
        # A lock that is held raises Timeout, which is an OSError.
        with suppress(OSError), FileLock(lock_file(*entry), timeout=0):
            if _last_use(entries[entry]) == used[entry]:  # Nobody has come for it meanwhile.
                for path in entries[entry]:
                    remove(path)
                excess -= sizes[entry]
                lock_file(*entry).unlink()


def remove(path: Path) -> None:
    if path.is_dir():
        # Renamed first, since what a kill left of it would otherwise pass for the whole.
        shutil.rmtree(path.rename(path.with_suffix(f".unpacking-{os.getpid()}")))
    else:
        path.unlink(missing_ok=True)


def size_of(path: Path) -> int:
    """An unpacked archive never changes and may hold many files, so its size is noted once."""
    with suppress(OSError):  # Another process may remove it meanwhile.
        if path.suffix != ".unpacked":
            return _measured(path)
        note = path.with_name(f".{path.stem}.size")
        with suppress(OSError, ValueError):
            return int(note.read_text())
        size = _measured(path)
        note.write_text(str(size))
        return size
    return 0


def _measured(path: Path) -> int:
    files = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


def _last_use(paths: Iterable[Path]) -> int:
    times = [0]
    for path in paths:
        with suppress(OSError):
            times.append(0 if path.suffix == ".size" else path.stat().st_mtime_ns)
    return max(times)
