"""The finished runs under a folder."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fbftl_flwr.evaluation.verdict import judged
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.keys import OPERATIONAL, flatten
from fbftl_flwr.scenario.unread import unread_keys
from fbftl_flwr.store.origin import CODE, DATA, SPLIT
from fbftl_flwr.store.outcomes import Outcomes
from fbftl_flwr.store.result import Rate, Result, RoundLine, Verdict
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.store.scan_result import is_scan
from fbftl_flwr.store.sweep_folder import CellEntry, read_index

SEEDS = ("seed", "pretrain.seed")


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    folder: RunFolder
    result: Result
    outcomes: Outcomes | None = None
    labels: dict[str, Any] = field(default_factory=dict)  # Its place in a sweep.
    labelled: dict[str, list[str]] = field(default_factory=dict)  # As in `CellEntry`.
    # Where another run has the same settings but other code or data; they count as settings.
    versions: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, cell: CellEntry | None = None) -> "Run":
        folder = RunFolder(path)
        result = folder.read_result()
        if result.verdict is None:  # Format 1.
            result = judged(result, folder.read_rounds(), None)
        place = (cell.labels, cell.labelled) if cell else ({}, {})
        return cls(folder.path.name, folder, result, folder.read_outcomes(), *place)

    @cached_property
    def rounds(self) -> list[RoundLine]:
        return self.folder.read_rounds()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those that decide the result."""
        stored = flatten(self.result.scenario)
        idle = {*OPERATIONAL, *unread_keys(stored)}
        return {k: v for k, v in stored.items() if k not in idle} | self.versions

    @property
    def seed(self) -> tuple[object, ...]:
        return tuple(map(self.settings.get, SEEDS))

    @property
    def verdict(self) -> Verdict:
        assert self.result.verdict is not None
        return self.result.verdict

    @property
    def destroyed(self) -> bool:
        """Whether an attack that aimed at a backdoor ruined the model instead."""
        return self.verdict.kind == "accuracy-attack" and not self.result.aims_at_accuracy

    @property
    def success(self) -> Rate | None:
        return success.attacked if (success := self.result.attack_success) else None


def find_runs(path: Path) -> tuple[list[Run], list[CellEntry]]:
    """The finished runs of a run's folder, a sweep's, or a folder of runs; and any other cells."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder")
    if (cells := read_index(path)) is None:
        found = [path] if (path / "result.json").is_file() else path.rglob("result.json")
        folders = sorted(item if item == path else item.parent for item in found)
        folders = [folder for folder in folders if not is_scan(folder)]  # Each has its own page.
        cells = [CellEntry(folder=str(folder.relative_to(path))) for folder in folders]
    runs, unfinished = [], []
    for cell in cells:
        if cell.error is None and RunFolder(path / cell.folder).result_file.is_file():
            runs.append(Run.read(path / cell.folder, cell))
        else:
            unfinished.append(cell)
    if not runs and not unfinished:
        raise InputError(f"{path} holds no finished run")
    return _with_versions(runs), unfinished


def _with_versions(runs: list[Run]) -> list[Run]:
    """Otherwise an edit between two runs would be credited to whatever setting they differ in."""

    def digests(run: Run) -> dict[tuple[str, str], str]:
        settings, origin = run.settings, {CODE: "format 1"} | run.result.origin
        named = {DATA: (settings.get("data.source"), run.result.image_shape)}
        return {
            (key, str(named.get(key, settings.get(key)))): (digest or "unknown")[:8]
            for key, digest in origin.items()
            if key != SPLIT
        }

    seen = defaultdict(set)
    for run in runs:
        for subject, digest in digests(run).items():
            seen[subject].add(digest)
    return [
        replace(
            run,
            versions={
                f"{subject[0]}_version": digest
                for subject, digest in digests(run).items()
                if len(seen[subject]) > 1
            },
        )
        for run in runs
    ]
