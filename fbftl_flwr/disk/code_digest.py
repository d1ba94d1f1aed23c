"""Digests of the code that a stage runs, so that nothing made by other code is reused.

A module counts with everything that it imports. Our own modules and the user's count by their
source, and installed libraries by their version.
"""

import ast
import hashlib
import os
import site
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

import psutil

from fbftl_flwr import IMPORTED_AT
from fbftl_flwr.disk.hashing import digest_of

PACKAGE = __name__.partition(".")[0]
DISTRIBUTIONS = {"PIL": "pillow", "sklearn": "scikit_learn"}

# The users' modules that we imported, each with its `__spec__`, which a reload replaces, and the
# digest of its source at that time.
_imported: dict[str, tuple[object, str | None]] = {}
# For a plug-in's module, all that came with it, by `import` statements or in any other way.
_companions: dict[str, list[str]] = {}
_importing = threading.RLock()


def code_digest(*modules: str, without: Iterable[str] = ()) -> str | None:
    """None if the running code cannot be read, as in a notebook or after an edit to its file.

    `without` names parts of this package that are imported but cannot change the stage's output.
    """
    skipped = tuple(f"{PACKAGE}.{part}" for part in without)
    by_source = {PACKAGE, *(name.partition(".")[0] for name in modules)}
    waiting, found = list(modules), dict[str, str]()
    while waiting:
        name = waiting.pop()
        top = name.partition(".")[0]
        if name in found or name.startswith(skipped):
            continue
        if top not in by_source and (version := _library_version(top)) is not None:
            found[top] = version
        elif (file := _source_file(name)) is not None:
            if (digest := _running_source(name, file)) is None:
                return None
            found[name] = digest
            waiting += [*_imports(name, file, digest), *_companions.get(name, ())]
        elif name in modules:
            return None
    return digest_of(found)


def modules_defining(*values: object) -> set[str]:
    """Where these objects' classes and their bases were written, libraries aside."""
    names = {base.__module__ for value in values for base in type(value).__mro__}
    return {name for name in names if not _is_library(name)}


@contextmanager
def recording_imports(root: str) -> Iterator[None]:
    """Note the source of each of the user's modules that is imported meanwhile."""
    with _importing:
        before = set(sys.modules)
        try:
            yield
        finally:
            family = root.partition(".")[0]
            for name in sys.modules.keys() - before:
                top = name.partition(".")[0]
                is_users = top == family or not _is_library(name)
                if is_users and top != PACKAGE and (file := _source_file(name)):
                    _imported[name] = sys.modules[name].__spec__, _file_digest(file)
                    _companions.setdefault(root, []).append(name)


def forget_edited_modules() -> None:
    """If a module that we imported has been edited since, have all of them imported afresh."""
    with _importing:
        files = {name: _source_file(name) for name in _imported if _is_our_import(name)}
        if any(file and _file_digest(file) != _imported[name][1] for name, file in files.items()):
            for name in files:
                del sys.modules[name]
            _imported.clear()
            _companions.clear()


def _is_our_import(name: str) -> bool:
    return name in _imported and getattr(sys.modules.get(name), "__spec__", 0) is _imported[name][0]


def _running_source(name: str, file: Path) -> str | None:
    """The file's digest, if that is surely the version that runs."""
    digest = _file_digest(file)
    if digest is None or name not in sys.modules:
        return digest
    if _is_our_import(name):
        return digest if digest == _imported[name][1] else None
    earliest_import = IMPORTED_AT if name.startswith(PACKAGE) else _process_start()
    status = file.stat()
    return (
        digest
        if (status.st_mtime if os.name == "nt" else status.st_ctime) < earliest_import
        else None
    )


@cache
def _process_start() -> float:
    return psutil.Process().create_time()


def _file_digest(file: Path) -> str | None:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError:
        return None


def _source_file(name: str) -> Path | None:
    """Found without importing anything."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        folders = None
        for part in name.split("."):
            spec = find_spec(part) if folders is None else PathFinder.find_spec(part, folders)
            if spec is None:
                return None
            file, folders = spec.origin, list(spec.submodule_search_locations or ())
    return Path(file) if file else None


@lru_cache(maxsize=4096)
def _imports(name: str, file: Path, digest: str) -> list[str]:
    """The modules that a file imports, in functions too. `digest` keys this function's cache."""
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    try:
        statements = list(_statements(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # A compiled extension.
        return []
    found = []
    for node in statements:
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                inner = f"{base}.{alias.name}"
                found.append(inner if _is_submodule(base, alias.name) else base)
    return found


def _is_submodule(base: str, name: str) -> bool:
    file = sys.modules.get(base) and getattr(sys.modules[base], "__file__", None)
    is_package = not file or Path(file).stem == "__init__"
    return is_package and _source_file(f"{base}.{name}") is not None


def _statements(parent: ast.AST) -> Iterator[ast.AST]:
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for node in getattr(parent, block, ()):
            yield node
            for_typing = (
                isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"
            )
            if not for_typing:
                yield from _statements(node)


def _is_library(name: str) -> bool:
    top = name.partition(".")[0]
    return top != PACKAGE and _library_version(top) is not None


@cache
def _library_version(top: str) -> str | None:
    """None for code that is not installed as a library, editable installs included."""
    if top in sys.stdlib_module_names:
        return ""
    file = _source_file(top)
    for folder in (*site.getsitepackages(), site.getusersitepackages()):
        if file is not None and file.is_relative_to(folder):
            prefix = f"{DISTRIBUTIONS.get(top, top.lower())}-"
            return " ".join(name for name in _installed(folder) if name.startswith(prefix))
    return None


@cache
def _installed(folder: str) -> list[str]:
    """Their names hold the versions; `importlib.metadata` takes far longer to give the same."""
    return sorted(path.name.lower() for path in Path(folder).glob("*.dist-info"))
