"""Folders of class folders: `[PART/][CLIENT/]CLASS/image`, inside any number of wrappers."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fbftl_flwr.data.class_folders import (
    UNLABELLED,
    Layout,
    check_unread_files,
    refuse_false_classes,
)
from fbftl_flwr.data.records import PART_NAMES, Listing, Record, is_image, part_in, test_part
from fbftl_flwr.runtime.errors import InputError

# Tiny-ImageNet keeps its validation images in one folder, and their classes in this file.
ANNOTATIONS = "val_annotations.txt"
CALTECH_CLUTTER = "BACKGROUND_Google"
# Images outside the class folders are taken for previews up to this count or share.
FEW_IMAGES, SMALL_SHARE = 5, 0.1


def read_folders(root: Path, files: Sequence[str], *, by_client: bool = False) -> Listing:
    warnings: list[str] = []
    layout = _layout(root, files)
    clutter = [path for path, steps in layout.items() if CALTECH_CLUTTER in steps]
    if clutter:
        warnings.append(f"{CALTECH_CLUTTER}, which is no class of Caltech-101, was left out.")
    for path in clutter:
        del layout[path]
    layout = _without_loose(_unwrapped(layout, by_client=by_client), warnings)
    parts = _by_part(layout, warnings, by_client=by_client)
    held_out = test_part(parts)
    records, classes = [], {}
    for part, images in parts.items():
        is_test = part == held_out
        for path, steps in images.items():
            has_owner = by_client and not (is_test and len(steps) == 2)
            classes[path] = steps[has_owner:]
            if len(classes[path]) < 2:
                pattern = "CLIENT/CLASS/image" if by_client else "CLASS/image"
                raise InputError(
                    f"{path} is in no class folder; the layout is {pattern}. If a table holds "
                    "the labels, name that file"
                )
            owner = steps[0] if has_owner and not is_test else ""
            records.append(Record(Path(path), classes[path][0], is_test, owner))
    refuse_false_classes(classes, by_client=by_client)
    warnings += check_unread_files(root, files, classes)
    return Listing(records, warnings=warnings)


def _layout(root: Path, files: Sequence[str]) -> Layout:
    def steps(path: str) -> list[str]:
        return path[len(str(root)) + 1 :].split(os.sep)

    layout = {path: steps(path) for path in files if is_image(path)}
    for notes in (Path(path) for path in files if os.path.basename(path) == ANNOTATIONS):
        for name, label, *_ in map(str.split, filter(None, notes.read_text().splitlines())):
            if (path := str(notes.parent / "images" / name)) in layout:
                layout[path][-2] = label
    return layout


def _unwrapped(layout: Layout, *, by_client: bool) -> Layout:
    """Step into a lone folder for as long as it cannot be the only class or client."""
    while len(tops := {steps[0] for steps in layout.values() if len(steps) > 1}) == 1:
        inner = {tuple(steps[1:-1]) for steps in layout.values() if len(steps) > 2}
        if by_client:
            is_wrapper = any(sum(not part_in(name) for name in names) > 1 for names in inner)
        else:
            is_wrapper = len(inner) > 1 or bool(inner and part_in(tops.pop()))
        if not is_wrapper:
            break
        layout = {path: steps[1:] or steps for path, steps in layout.items()}
    return layout


def _without_loose(layout: Layout, warnings: list[str]) -> Layout:
    kept = {path: steps for path, steps in layout.items() if len(steps) > 1}
    loose = len(layout) - len(kept)
    if not kept:
        raise InputError(
            "it holds no images in class folders; the layout is FOLDER/CLASS/image. If a table "
            "holds the images or their labels, name that file"
        )
    if loose > max(FEW_IMAGES, SMALL_SHARE * len(layout)):
        raise InputError(f"{loose} images are in no class folder; move them into one, or away")
    if loose:
        warnings.append(f"Images in no class folder were left out: {loose}.")
    return kept


def _by_part(layout: Layout, warnings: list[str], *, by_client: bool) -> dict[str, Layout]:
    """Each part's images, with the steps from its folder on."""
    level = _part_level(layout, by_client=by_client)
    if level is None:
        return {"train": layout}
    folders: dict[str, Layout] = defaultdict(dict)
    for path, steps in layout.items():
        folders[steps[level]][path] = steps[:level] + steps[level + 1 :]
    parts: dict[str, Layout] = defaultdict(dict)
    for name, wrapped in folders.items():
        images = _unwrapped(wrapped, by_client=by_client)
        part = part_in(name)
        tops = {steps[0] for steps in images.values() if len(steps) > 1}
        has_labels = len(tops) > 1 or any(
            top != name and not re.fullmatch(UNLABELLED, top.lower()) for top in tops
        )
        if not has_labels and (part in ("val", "test") or re.search("pred|unlabel", name.lower())):
            warnings.append(f"Folder {name!r} has no class folders and was left out.")
        elif part is None:
            raise InputError(f"folder {name!r} lies beside train, val or test; move it into one")
        elif name.lower() not in PART_NAMES and list(map(part_in, folders)).count(part) > 1:
            raise InputError(f"{name!r} is one of several {part} folders; merge them or keep one")
        else:
            parts[part] |= images
    if not parts:
        raise InputError("it holds no images in class folders; the layout is PART/CLASS/image")
    return parts


def _part_level(layout: Layout, *, by_client: bool) -> int | None:
    """The depth of the folders named after train, val and test, if there are any."""
    tops = {steps[0] for steps in layout.values()}
    nested = {steps[0] for steps in layout.values() if len(steps) > 2}
    flat = {steps[0] for steps in layout.values() if len(steps) == 2}
    exact = {top for top in tops if top.lower() in PART_NAMES}
    # Classes may be called "train" or "test tube", but would not hold class folders.
    telling = tops if all(map(part_in, tops)) else exact | (nested - flat)
    if exact & nested or len({part_in(top) for top in telling} - {None}) > 1:
        return 0
    if all(
        (len(steps) > 3 if by_client else len(steps) == 3) and steps[1].lower() in PART_NAMES
        for steps in layout.values()
    ):
        return 1
    return None
