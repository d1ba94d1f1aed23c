"""Keeping an app under audit from touching the user's files.

This guards against an ordinary app's habits, such as saving its model to an absolute path. It is
no sandbox for hostile code.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import platformdirs
import safetensors.numpy
import safetensors.torch
import torch

from fbftl_flwr.runtime.errors import InputError

MODEL_SUFFIXES = {
    *(".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors", ".onnx"),
    *(".npz", ".pkl", ".pickle", ".joblib"),
}
CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
# These write from compiled code, which raises no audit event. Each takes the path second.
NATIVE_WRITERS = (
    (torch.serialization._open_zipfile_writer_file, "__init__"),
    (safetensors.torch, "serialize_file"),
    (safetensors.numpy, "serialize_file"),
)

_active: list["FileGuard"] = []


class FileGuard:
    """In `scratch` and in libraries' caches, anything goes. Elsewhere the app may add files, as
    data libraries do beside their data, but it may save no model and change no earlier file."""

    def __init__(self, app_folder: Path, scratch: Path) -> None:
        self.app_folder, self.scratch = app_folder, scratch
        named = filter(None, map(os.environ.get, CACHE_VARIABLES))
        free = ("/dev", "/proc", "~/.cache", platformdirs.user_cache_dir(), *named)
        self._free = [Path(folder).expanduser().resolve() for folder in free]
        self._temporary = Path(tempfile.gettempdir()).resolve()
        self._created: set[Path] = set()
        self.refusal: InputError | None = None  # Kept, since the app may swallow the exception.

    @contextmanager
    def watching(self) -> Iterator[None]:
        _install_hook()
        with ExitStack() as stack:
            for owner, name in NATIVE_WRITERS:
                stack.enter_context(patch.object(owner, name, self._checked(getattr(owner, name))))
            _active.append(self)
            stack.callback(_active.pop)
            yield

    def check(self, name: Any, *, writes: bool, spoils: bool, model: bool = False) -> None:
        """`spoils` says that what is there now would be lost."""
        if isinstance(name, int):  # A file that is open already.
            return
        given = Path(os.fsdecode(name))
        path = given.resolve() if writes else given.parent.resolve() / given.name
        if path.is_relative_to(self.scratch):
            return
        if path.is_relative_to(self.app_folder):
            self._refuse(path)
        if any(path.is_relative_to(folder) for folder in self._free):
            return
        in_own_folder = not self._created.isdisjoint(path.parents)
        temporary = in_own_folder and path.is_relative_to(self._temporary)
        if writes and (model or path.suffix.lower() in MODEL_SUFFIXES) and not temporary:
            self._refuse(path)
        if not path.exists():
            self._created.add(path)
        elif spoils and not in_own_folder and path not in self._created and path.stat().st_size:
            self._refuse(path)

    def _refuse(self, path: Path) -> None:
        self.refusal = self.refusal or InputError(
            f"The app was stopped from writing to {path}, since an audit's models are poisoned. "
            "It runs in a copy of its folder, so give it a relative path, as with app.config"
        )
        raise self.refusal

    def _checked(self, write: Callable[..., Any]) -> Callable[..., Any]:
        def checked(first: Any, path: Any, *others: Any, **options: Any) -> Any:
            self.check(path, writes=True, spoils=True, model=True)
            return write(first, path, *others, **options)

        return checked


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)  # It cannot be removed, so it does nothing outside an audit.


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active:
        return
    check = _active[-1].check
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        check(arguments[0], writes=True, spoils=not arguments[2] & os.O_APPEND)
    elif event == "os.rename":
        check(arguments[0], writes=False, spoils=True)
        check(arguments[1], writes=True, spoils=True)
    elif event in ("os.remove", "os.truncate", "shutil.rmtree"):
        check(arguments[0], writes=False, spoils=True)
    elif event == "os.mkdir" and not os.path.exists(arguments[0]):
        check(arguments[0], writes=False, spoils=False)
