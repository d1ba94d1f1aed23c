"""The runs under a folder, and the groups of them that differ only in seed."""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fbftl_flwr.errors import InputError
from fbftl_flwr.scenario.keys import OPERATIONAL, flatten
from fbftl_flwr.store.result import Rate, Result
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.store.sweep_folder import CellEntry, read_index

SEEDS = ("seed", "pretrain.seed")
NAMING = ("attack.name", "attack.adaptive")
DEFENCE_STAGES = {
    "defense.pretraining": "none",
    "defense.filter": "none",
    "defense.aggregator": "mean",
    "defense.inference": "none",
}


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    folder: RunFolder
    result: Result
    labels: dict[str, Any]  # Its place in a sweep.

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {k: v for k, v in flatten(self.result.scenario).items() if k not in OPERATIONAL}


@dataclass(frozen=True, eq=False)
class Group:
    attack: str
    defence: str  # Empty when there is none.
    federation: str  # Equal for groups that differ only in attack and defence.
    runs: list[Run]

    @property
    def adaptive(self) -> bool:
        return bool(self.runs[0].settings.get("attack.adaptive"))

    @property
    def complete(self) -> bool:
        return all(run.result.attack_complete for run in self.runs)

    @property
    def seeds(self) -> int:
        return len({tuple(map(run.settings.get, SEEDS)) for run in self.runs})

    def rate(self, pick: Callable[[Result], Rate | None]) -> Rate | None:
        """The mean rate, with bounds that span every seed's: seeds may share test images, so they
        are not pooled, and a defence may hold on one and fail outright on the next."""
        rates = [rate for run in self.runs if (rate := pick(run.result))]
        if len(rates) < len(self.runs):
            return None
        return Rate(
            rate=statistics.fmean(rate.rate for rate in rates),
            n=min(rate.n for rate in rates),
            low=min(rate.low for rate in rates),
            high=max(rate.high for rate in rates),
        )

    def success(self, model: str = "attacked") -> Rate | None:
        return self.rate(lambda result: getattr(result.attack_success, model, None))

    def clear_effects(self) -> list[int]:
        """For each run, 1 or -1 if poisoning clearly raised or lowered success, and else 0."""
        return [(rate.low > twin.high) - (rate.high < twin.low) for rate, twin in self._scored()]

    def spread(self) -> tuple[float, float] | None:
        """The lowest and highest success of any seed."""
        rates = [attacked.rate for attacked, _ in self._scored()]
        return (min(rates), max(rates)) if len(rates) > 1 else None

    def accuracy(self, model: str = "attacked") -> Rate:
        rate = self.rate(lambda result: getattr(result.accuracies, model))
        assert rate is not None
        return rate

    def _scored(self) -> list[tuple[Rate, Rate]]:
        """The attacked model's success and its twin's, for each run that has both."""
        successes = [run.result.attack_success for run in self.runs]
        return [(own.attacked, own.no_attackers) for own in successes if own and own.attacked]


def find_runs(path: Path) -> tuple[list[Run], list[CellEntry]]:
    """The finished runs of a run's folder, a sweep's, or a folder of runs; and any other cells."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder")
    if (cells := read_index(path)) is None:
        found = [path] if (path / "result.json").is_file() else path.rglob("result.json")
        folders = sorted(item if item == path else item.parent for item in found)
        cells = [CellEntry(folder=str(folder.relative_to(path))) for folder in folders]
    runs, unfinished = [], []
    for cell in cells:
        folder = RunFolder(path / cell.folder)
        if folder.result_file.is_file():
            runs.append(
                Run(Path(cell.folder).name or path.name, folder, folder.read_result(), cell.labels)
            )
        else:
            unfinished.append(cell)
    if not runs and not unfinished:
        raise InputError(f"{path} holds no finished run")
    return runs, unfinished


def varying_keys(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({json.dumps(run.settings.get(key)) for run in runs}) > 1]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    varying = [key for key in varying_keys(runs) if key not in SEEDS]
    defence_keys = [k for k in varying if k.startswith("defense.") and k not in DEFENCE_STAGES]
    attack_keys = [k for k in varying if not k.startswith("defense.") and k not in NAMING]
    federation_keys = [k for k in attack_keys if not k.startswith("attack.")]
    axes = _axes_that_move(runs, attack_keys)
    groups: dict[tuple[str, str], Group] = {}
    for run in runs:
        settings = run.settings
        stages = [
            short(settings[k]) for k, off in DEFENCE_STAGES.items() if settings.get(k, off) != off
        ]
        defence = " + ".join(stages)
        if run.result.aggregation.told_attackers is not None:
            defence += " (told f)"
        if defence:
            defence = ", ".join([defence, *_assignments(run, defence_keys)])
        name = "adaptive " * bool(settings.get("attack.adaptive")) + short(settings["attack.name"])
        attack = ", ".join([name, *_assignments(run, attack_keys)])
        title = ", ".join([name, *(f"{a}={run.labels[a]}" for a in axes)])
        title = title if axes else attack
        federation = ", ".join(_assignments(run, federation_keys))
        groups.setdefault((attack, defence), Group(title, defence, federation, [])).runs.append(run)
    return list(groups.values())


def _axes_that_move(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    """The sweep's axes that name these settings more briefly, or none if they cannot stand in."""

    def decide(axes: Sequence[str]) -> bool:
        named: dict[str, list[str]] = {}
        pairs = [(str([run.labels[a] for a in axes]), _assignments(run, keys)) for run in runs]
        return all(named.setdefault(labels, values) == values for labels, values in pairs)

    axes = list(runs[0].labels) if runs else []
    if not decide(axes):
        return []
    for axis in reversed(axes):
        if decide(fewer := [other for other in axes if other != axis]):
            axes = fewer
    return axes


def short(value: object) -> str:
    """A plug-in by its class's name."""
    return str(value).rpartition(":")[2]


def _assignments(run: Run, keys: Sequence[str]) -> list[str]:
    values = {key: run.settings.get(key) for key in keys}
    return [f"{key}={value}" for key, value in values.items() if value is not None]
