"""Checks that the folders taken for classes are classes, and that none of their images is lost."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from fbftl_flwr.data.records import PART_NAMES, is_image
from fbftl_flwr.runtime.errors import InputError

# For each image, the names of the folders that lead to it, and then its own.
Layout = dict[str, list[str]]

UNLABELLED = r"images?|imgs?|unlabell?ed|unsorted|unknown|test"
NOT_A_CLASS = re.compile(
    r"(jpeg)?images?|imgs?|unlabell?ed|unsorted|annotations|segmentations|thumbnails|data(set)?"
    r"|docs?|assets|(.*[ _-])?(images|imgs|batch|fold|shard|chunk|client)[ _-]?\d+"
    r"|.*images[ _-]part[ _-]?\d+|part[ _-]?\d+"
)
NOTE_SUFFIXES = frozenset(
    {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".toml", ".pdf", ".html"}
    | {".py", ".pyc", ".ipynb", ".sh", ".log"}
)
UNREADABLE_IMAGES = frozenset(
    {".heic", ".heif", ".jxl", ".dcm", ".dicom", ".nii", ".exr", ".svs", ".psd", ".fits"}
    | {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
)
NEARLY_ALL = 0.9


def refuse_false_classes(classes: Layout, *, by_client: bool) -> None:
    """Read as classes, other folders would give a plausible and wrong result."""
    inner: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for steps in classes.values():
        inner[steps[0]].add(tuple(steps[1:-1]))
    sizes = Counter(steps[0] for steps in classes.values())
    flat = {name for name, folders in inner.items() if () in folders}
    shared: Counter[str] = Counter()
    for name, folders in inner.items():
        below = {step for folder in folders for step in folder}
        dwarfs_the_rest = NEARLY_ALL * len(classes) < sizes[name] < len(classes)
        if (
            below & (flat - {name})
            or any(step.lower() in PART_NAMES for step in below - {name})
            or (dwarfs_the_rest and len(folders) > 1 and name not in flat)
        ):
            raise InputError(
                f"folder {name!r} seems to hold a data set of its own; name that folder or move "
                "it away. If it is a class, put the images directly in it"
            )
        if name not in flat:
            shared.update(_first_branches(folders))
    if not by_client and len(shared) > 1 and max(shared.values()) > 1:
        raise InputError(
            "its folders share subfolder names, as in CLIENT/CLASS/image. If they are clients, "
            "set data.partition=natural; if they are classes, put the images directly in them; "
            "if they are versions of the data, name one"
        )
    if name := next((name for name in inner if NOT_A_CLASS.fullmatch(name.lower())), ""):
        raise InputError(
            f"folder {name!r} does not look like a class. If a table holds the labels, name that "
            "file; otherwise move the folder away, or rename it if it is a class"
        )


def _first_branches(folders: set[tuple[str, ...]]) -> set[str]:
    """The subfolder names at the first level that has several, or else the innermost name."""
    levels = [set(names) for names in zip(*folders, strict=False)]
    return next((names for names in levels if len(names) > 1), levels[-1])


def check_unread_files(root: Path, files: Sequence[str], classes: Layout) -> list[str]:
    """Refuse files that may be images of a class, and return warnings of the others."""
    images = Counter(path.rsplit(os.sep, len(steps) - 1)[0] for path, steps in classes.items())
    homes = {os.path.dirname(folder) for folder in images}
    stems = {os.path.splitext(path)[0] for path in classes}
    unread: dict[Path, list[Path]] = defaultdict(list)
    suffixes: Counter[str] = Counter()
    for path in (Path(path) for path in files if not is_image(path)):
        suffix = path.suffix.lower()
        if suffix in NOTE_SUFFIXES or path.name.upper() in ("README", "LICENSE"):
            continue
        suffixes[suffix or "no suffix"] += 1
        if str(path.with_suffix("")) in stems:  # A sidecar, or the original of a converted image.
            continue
        folder = next((above for above in path.parents if str(above.parent) in homes), None)
        if suffix in UNREADABLE_IMAGES and path.parent != root:
            raise _unreadable(path.relative_to(root))
        if folder is not None:
            unread[folder].append(path)
    for folder, paths in unread.items():
        if len(paths) > images[str(folder)]:
            raise _unreadable(paths[0].relative_to(root))
    kinds = ", ".join(f"{count} with {suffix}" for suffix, count in sorted(suffixes.items()))
    return [f"Files that are not images were left out: {kinds}."] if kinds else []


def _unreadable(example: Path) -> InputError:
    return InputError(
        f"files such as {example} cannot be read, and their class would lose them; convert them "
        "to PNG or JPEG, or move them away"
    )
