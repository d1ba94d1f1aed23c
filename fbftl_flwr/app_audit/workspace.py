"""A throwaway copy of the app's folder, in which its code is imported and run."""

import importlib
import logging
import os
import re
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from fbftl_flwr.app_audit.file_guard import FileGuard
from fbftl_flwr.app_audit.project import Project
from fbftl_flwr.disk.code_digest import PACKAGE
from fbftl_flwr.disk.hashing import digest_of
from fbftl_flwr.methods.plugins import load_object
from fbftl_flwr.methods.stages import CHOSEN
from fbftl_flwr.runtime.errors import FbftlError, RunError, brief
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.scenario.schema import Scenario

# Data can be large, so it is linked to and not copied. No model is saved under such a name.
DATA_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".parquet", ".arrow"}


@dataclass(frozen=True)
class Workspace:
    project: Project
    scratch: Path
    scenario: Scenario

    @property
    def folder(self) -> Path:
        return self.scratch / "copy" / self.project.folder.name

    @property
    def log_file(self) -> Path:
        return self.scratch / "app.log"

    @property
    def run_config(self) -> dict[str, Any]:
        return self.project.run_config(self.scenario)

    def renew(self) -> None:
        """So that a run of the app finds nothing that an earlier run saved."""
        shutil.rmtree(self.folder.parent, ignore_errors=True)
        for parent, folders, files in os.walk(self.project.folder):
            here = Path(parent)
            (copied := self.folder / here.relative_to(self.project.folder)).mkdir(parents=True)
            folders[:] = [name for name in folders if self._is_part_of_app(here / name)]
            for source in (here / name for name in (*folders, *files)):
                if source.is_symlink() or (
                    source.suffix.lower() in DATA_SUFFIXES and source.is_file()
                ):
                    (copied / source.name).symlink_to(self._link_target(source))
                elif source.is_file():
                    shutil.copyfile(source, copied / source.name)
        # An app may read `../data`.
        for sibling in self.project.folder.parent.iterdir():
            if sibling != self.project.folder:
                (self.folder.parent / sibling.name).symlink_to(sibling)

    def code_digest(self) -> str:
        files = sorted([*self.folder.rglob("*.py"), self.folder / "pyproject.toml"])
        return digest_of([(str(f.relative_to(self.folder)), f.read_bytes().hex()) for f in files])

    @contextmanager
    def entered(self, title: str) -> Iterator[FileGuard]:
        """The app's modules are imported afresh in here, and what it prints goes to the log."""
        guard = FileGuard(self.project.folder, self.scratch)
        with ExitStack() as stack:
            output = stack.enter_context(self.log_file.open("a", 1, "utf-8", "replace"))
            print(f"===== {title} =====", file=output)
            stack.callback(sys.modules.update, self._unload(self.project.folder))
            stack.callback(self._unload, self.folder)
            for change in (
                *(chdir(self.folder), redirect_stdout(output), redirect_stderr(output)),
                patch.object(sys, "path", [str(self.folder), *map(self._in_copy, sys.path)]),
                patch.object(sys, "dont_write_bytecode", True),
                guard.watching(),
            ):
                stack.enter_context(change)
            for handler in logging.getLogger("flwr").handlers:
                if isinstance(handler, logging.StreamHandler):
                    stack.enter_context(patch.object(handler, "stream", output))
            importlib.invalidate_caches()
            try:
                yield guard
            except (Exception, SystemExit) as error:  # The app's code can raise anything.
                traceback.print_exc()
                if isinstance(error, FbftlError) and not guard.refusal:
                    raise
                raise guard.refusal or RunError(f"The app failed{self._where(error)}") from error
            if guard.refusal:
                raise guard.refusal

    def component(self, name: str) -> Any:
        return self.load(self.project.component(name), name)

    def load(self, path: str, key: str) -> Any:
        """What `path` names. A file of the app is read from the copy, as one of its modules."""
        location, _, name = path.rpartition(":")
        if not location.endswith(".py"):
            return load_object(path, key)
        if (file := Path(location).resolve()).is_relative_to(self.project.folder):
            parts = file.relative_to(self.project.folder).with_suffix("").parts
            return load_object(f"{'.'.join(parts)}:{name}", key)
        loaded = load_object(path, key)
        del sys.modules[file.stem]  # It may hold this import of the app's modules.
        return loaded

    def modules(self) -> list[ModuleType]:
        return list(self._modules_in(self.folder).values())

    def _unload(self, folder: Path) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in self._modules_in(folder)}

    def _modules_in(self, folder: Path) -> dict[str, ModuleType]:
        """The app's own: not the scenario's plug-ins, nor those of an environment in its folder."""
        settings = flatten(self.scenario.model_dump())
        files = re.findall(r"(\w+)\.py:", str([settings[stage.key] for stage in CHOSEN]))
        others, found = {"__main__", PACKAGE, *files}, {}
        for name, module in list(sys.modules.items()):
            attributes = getattr(module, "__dict__", {})
            place = str(
                attributes.get("__file__") or next(iter(attributes.get("__path__", ())), "")
            )
            inside = place.startswith(f"{folder}{os.sep}") and name.split(".")[0] not in others
            if inside and (self.folder / Path(place).relative_to(folder)).exists():
                found[name] = module
        return found

    def _in_copy(self, entry: str) -> str:
        """An app that was installed with `pip install -e` has put its own folder on the path."""
        if (path := Path(entry).resolve()).is_relative_to(self.project.folder):
            copied = self.folder / path.relative_to(self.project.folder)
            return str(copied) if copied.exists() else entry
        return entry

    def _is_part_of_app(self, folder: Path) -> bool:
        is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
        return not (is_environment or folder.name in (".git", "__pycache__", self.scratch.name))

    def _link_target(self, source: Path) -> Path:
        target = source.resolve()
        if source.is_symlink() and target.is_relative_to(self.project.folder):
            return self.folder / target.relative_to(self.project.folder)
        return target

    def _where(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        places = [
            f" at {Path(frame.filename).relative_to(self.folder)}:{frame.lineno}"
            for frame in frames
            if Path(frame.filename).is_relative_to(self.folder)
        ]
        return f"{''.join(places[-1:])}: {brief(error)}"
