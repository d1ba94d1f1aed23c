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
    names = _names_of_paths([table for run in runs for table in (run.result.scenario, run.labels)])
    # These may hold spaces, where the pattern would stop.
    known = {*(os.path.dirname(path) for path in names), str(folder), os.path.expanduser("~")}
    prefixes = sorted((p + os.sep for p in known if " " in p), key=len, reverse=True)

    def message(text: str) -> str:
        for prefix in prefixes:
            text = text.replace(prefix, "")
        return FOLDERS_IN_TEXT.sub("", text)

    def shown(run: Run) -> Run:
        result = run.result
        changes = {
            "scenario": _renamed(result.scenario, names),
            "warnings": list(map(message, result.warnings)),
            "faults": [f.model_copy(update={"reason": message(f.reason)}) for f in result.faults],
        }
        return replace(
            run, result=result.model_copy(update=changes), labels=_renamed(run.labels, names)
        )

    return list(map(shown, runs)), [
        cell.model_copy(update={"error": cell.error and message(cell.error)}) for cell in unfinished
    ]


def without_folders(scenario: dict[str, Any]) -> dict[str, Any]:
    return dict(_renamed(scenario, _names_of_paths([scenario])))


def _names_of_paths(tables: Sequence[dict[str, Any]]) -> dict[str, str]:
    values = [value for table in tables for value in _values(table)]
    paths = {value for value in values if isinstance(value, str) and os.path.isabs(value)}
    return {path: _shortest_name(path, paths) for path in paths}


def _renamed(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {k: v if _names_class(k, value) else _renamed(v, names) for k, v in value.items()}
    if isinstance(value, list):
        return [_renamed(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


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
