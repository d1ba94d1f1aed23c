"""Reports are passed around, so they show a file by its name and not by where it lies."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from fbftl_flwr.report.runs import Run
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.store.sweep_folder import CellEntry

FOLDERS_IN_TEXT = re.compile(r"""(?<![\w.:/\\~-])(?:[A-Za-z]:)?[/\\](?:[^\s'"/\\]+[/\\])+""")


def without_paths(
    runs: Sequence[Run], unfinished: Sequence[CellEntry], folder: Path
) -> tuple[list[Run], list[CellEntry]]:
    """Two files of one name keep as many folders as it takes to tell them apart."""
    tables = [table for run in runs for table in (run.result.scenario, run.labels)]
    values = [value for table in tables for value in _values(table)]
    paths = {value for value in values if isinstance(value, str) and os.path.isabs(value)}
    names = {path: _shortest_name(path, paths) for path in paths}
    # These may hold spaces, where the pattern would stop.
    known = {*(os.path.dirname(path) for path in paths), str(folder), os.path.expanduser("~")}
    prefixes = sorted((p + os.sep for p in known if " " in p), key=len, reverse=True)

    def setting(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: v if _names_class(key, value) else setting(v) for key, v in value.items()}
        if isinstance(value, list):
            return list(map(setting, value))
        return names.get(value, value) if isinstance(value, str) else value

    def message(text: str) -> str:
        for prefix in prefixes:
            text = text.replace(prefix, "")
        return FOLDERS_IN_TEXT.sub("", text)

    def shown(run: Run) -> Run:
        result = run.result
        changes = {
            "scenario": setting(result.scenario),
            "warnings": list(map(message, result.warnings)),
            "faults": [f.model_copy(update={"reason": message(f.reason)}) for f in result.faults],
        }
        return replace(run, result=result.model_copy(update=changes), labels=setting(run.labels))

    return list(map(shown, runs)), [
        cell.model_copy(update={"error": cell.error and message(cell.error)}) for cell in unfinished
    ]


def without_folders(settings: dict[str, Any]) -> dict[str, Any]:
    """Of one scenario's flat settings."""

    def shown(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(shown, value))
        return PurePath(value).name if isinstance(value, str) and os.path.isabs(value) else value

    classes = ("attack.target", "attack.source", "data.public_lacks")
    return {key: value if key in classes else shown(value) for key, value in settings.items()}


def _names_class(key: str, section: dict[str, Any]) -> bool:
    """A class may be called /m/01g317."""
    return key == "public_lacks" or (key in ("target", "source") and "target" in section)


def _values(settings: dict[str, Any]) -> Iterable[Any]:
    for value in flatten(settings).values():
        yield from value if isinstance(value, list) else [value]


def _shortest_name(path: str, paths: Iterable[str]) -> str:
    parts, others = PurePath(path).parts[1:], [PurePath(p).parts for p in paths if p != path]
    for count in range(1, len(parts)):
        if all(other[-count:] != parts[-count:] for other in others):
            return "/".join(parts[-count:])
    return "/".join(parts)
