"""The files under a folder, and a fingerprint that changes when any of them does."""

import os
from collections.abc import Iterable, Iterator

from fbftl_flwr.disk.hashing import digest_of

# What archivers, Windows and network drives leave behind; names that start with a dot go too.
CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"})


def visible_files(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Follows links, since data sets are often assembled from them, but never in a circle."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as scanner:
        entries = sorted(scanner, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in CLUTTER:
            continue
        if entry.is_dir():
            yield from visible_files(entry.path, above | {real})
        else:
            yield entry.path


def fingerprint(paths: Iterable[str]) -> str:
    """The change time catches an edit that kept the size and restored the modification time,
    and the inode a link that now points elsewhere."""
    stats = ((path, os.stat(path)) for path in paths)
    return digest_of(
        [(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]
    )
