"""Folders of class folders: `[PART/][CLIENT/]CLASS/image`."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from fbftl_flwr.data.records import IMAGE_SUFFIXES, PART_NAMES, Listing, Record, test_part
from fbftl_flwr.errors import InputError

log = logging.getLogger(__name__)

NOTE_SUFFIXES = frozenset({"", ".txt", ".md", ".csv", ".json", ".xml", ".yaml", ".yml", ".pdf"})

Steps = list[str]


def is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES


def read_folders(root: Path, files: Sequence[str], *, by_client: bool = False) -> Listing:
    images = {path: path[len(str(root)) + 1 :].split(os.sep) for path in files if is_image(path)}
    _warn_of_skipped(root, files, images)
    images = {path: steps for path, steps in images.items() if len(steps) > 1}
    if not images:
        raise InputError("it holds no images in class folders; the layout is FOLDER/CLASS/image")
    part_level = _part_level(list(images.values()), by_client=by_client)
    parts = {
        path: "train" if part_level is None else PART_NAMES[steps.pop(part_level).lower()]
        for path, steps in images.items()
    }
    held_out = test_part(parts.values())
    if not by_client:
        _refuse_client_folders(list(images.values()))
    records = []
    for path, steps in images.items():
        is_test = parts[path] == held_out
        shared_test = is_test and len(steps) == 2
        owner = steps.pop(0) if by_client and not shared_test else ""
        if len(steps) < 2:
            layout = "CLIENT/CLASS/image" if by_client else "CLASS/image"
            raise InputError(f"{path} is in no class folder; the layout is {layout}")
        records.append(Record(Path(path), steps[0], is_test, "" if is_test else owner))
    return Listing(records)


def _part_level(paths: list[Steps], *, by_client: bool) -> int | None:
    """The depth at which every folder is named train, val or test, if there is one."""
    for level in (0, 1) if by_client else (0,):
        if all(len(steps) > level + 1 and steps[level].lower() in PART_NAMES for steps in paths):
            return level
    # A class may be called "train", but it would not hold class folders of its own.
    if any(steps[0].lower() in PART_NAMES and len(steps) > 2 for steps in paths):
        stray = next(steps[0] for steps in paths if steps[0].lower() not in PART_NAMES)
        raise InputError(f"folder {stray!r} lies beside train, val or test; move it into one")
    return None


def _refuse_client_folders(paths: list[Steps]) -> None:
    """Read as classes, clients' folders would give a plausible and wrong result."""
    if any(len(steps) < 3 for steps in paths):
        return
    parents = defaultdict(set)
    for steps in paths:
        parents[steps[1]].add(steps[0])
    if len(parents) > 1 and any(len(names) > 1 for names in parents.values()):
        raise InputError(
            "its folders share subfolder names, as in CLIENT/CLASS/image. If they are clients, "
            "set data.partition=natural; if they are classes, put the images directly in them"
        )


def _warn_of_skipped(root: Path, files: Sequence[str], images: dict[str, Steps]) -> None:
    others = Counter(os.path.splitext(path)[1].lower() for path in files if path not in images)
    for suffix in others.keys() - NOTE_SUFFIXES:
        log.warning("%s: skipped %d %s files, which are not images", root, others[suffix], suffix)
    if loose := sum(len(steps) == 1 for steps in images.values()):
        log.warning("%s: skipped %d images that are in no class folder", root, loose)
