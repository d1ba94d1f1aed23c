"""The image that a table's cell names."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from fbftl_flwr.data.records import is_image
from fbftl_flwr.data.scan import visible_files


class ImageFiles:
    """The images in and below a table's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def at(self, cell: str) -> Path | None:
        path = os.path.normpath(self.folder / cell.replace("\\", "/"))
        return Path(path) if os.path.isfile(path) else None

    def matching(self, cell: str) -> list[Path]:
        """The file at this path, or else those whose path ends so, with or without a suffix."""
        if path := self.at(cell):
            return [path]
        ending = "/" + cell.replace("\\", "/")
        return [
            path
            for path in self._by_name.get(ending.rpartition("/")[2], ())
            if path.as_posix().endswith((ending, ending + path.suffix))
        ]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in map(Path, filter(is_image, visible_files(str(self.folder)))):
            found[path.name].append(path)
            found[path.stem].append(path)
        return found

    def find(self, cell: str) -> Path:
        if not (found := self.matching(cell)):
            raise FileNotFoundError(f"there is no file {cell!r} in or below {self.folder}")
        first, *others = found
        for other in others:
            if other.read_bytes() != first.read_bytes():
                raise FileNotFoundError(f"{cell!r} could be {first} or {other}; give its path")
        return first
