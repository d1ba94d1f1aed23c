"""Runs that differ only in seed, and the names that tell such groups apart."""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fbftl_flwr.evaluation.differences import across_seeds
from fbftl_flwr.evaluation.verdict import COMPARISONS
from fbftl_flwr.methods.catalogue import CATALOGUE
from fbftl_flwr.methods.stages import ATTACK, DEFENCES, UPDATE_ATTACK, Stage
from fbftl_flwr.report.runs import SEEDS, Run
from fbftl_flwr.scenario.methods import chosen_names
from fbftl_flwr.store.result import Difference, Rate, Result

SWITCHES = [entry.about.switch for entry in CATALOGUE[ATTACK] if entry.about.switch]
NAMING = (ATTACK.key, UPDATE_ATTACK.key, *SWITCHES)
DEFENCE_STAGES = [stage.key for stage in DEFENCES]


@dataclass(frozen=True, eq=False)
class Group:
    attack: str
    defence: str  # Empty when there is none.
    federation: str  # Equal for groups that differ only in attack and defence.
    runs: list[Run]

    @property
    def adaptive(self) -> bool:
        return self.runs[0].result.adaptive

    @property
    def seeds(self) -> set[tuple[object, ...]]:
        return {run.seed for run in self.runs}

    def only(self, wanted: Callable[[Run], object]) -> "Group":
        return replace(self, runs=[run for run in self.runs if wanted(run)])

    def rate(self, pick: Callable[[Result], Rate | None]) -> Rate | None:
        """The mean rate, with bounds that span every seed's: seeds may share test images, so they
        are not pooled, and a defence may hold on one and fail outright on the next."""
        if not (rates := [rate for run in self.runs if (rate := pick(run.result))]):
            return None
        return Rate(
            rate=statistics.fmean(rate.rate for rate in rates),
            n=min(rate.n for rate in rates),
            low=min(rate.low for rate in rates),
            high=max(rate.high for rate in rates),
        )

    def success(self, model: str = "attacked") -> Rate | None:
        return self.rate(lambda result: getattr(result.attack_success, model, None))

    def accuracy(self, model: str = "attacked") -> Rate:
        rate = self.rate(lambda result: getattr(result.accuracies, model))
        assert rate is not None
        return rate

    def effect(self, name: str, *, new_seeds: bool = True) -> Difference | None:
        """One of the result's `effects`, over the seeds. A seed that was run twice counts once."""
        runs = {run.seed: run for run in self.runs if getattr(run.result.effects, name)}.values()
        if not runs:
            return None
        each = [getattr(run.result.effects, name) for run in runs]
        pairs = [COMPARISONS[name].pairs(run.outcomes) for run in runs if run.outcomes]
        return across_seeds(each, pairs if len(pairs) == len(each) else None, new_seeds=new_seeds)

    def spread(self) -> tuple[float, float] | None:
        """The lowest and highest success of any seed."""
        rates = [run.success.rate for run in self.runs if run.success]
        return (min(rates), max(rates)) if len(rates) > 1 else None


def varying_keys(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)

    def values(key: str) -> set[str]:
        """A run that does not read a key agrees with any value; a plug-in's option does not."""
        readers = [run for run in runs if key in run.settings or "options." in key]
        return {json.dumps(run.settings.get(key)) for run in readers}

    return [key for key in keys if len(values(key)) > 1]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    varying = [key for key in varying_keys(runs) if key not in SEEDS]
    defence_keys = [k for k in varying if k.startswith("defense.") and k not in DEFENCE_STAGES]
    attack_keys = [k for k in varying if not k.startswith("defense.") and k not in NAMING]
    federation_keys = [k for k in attack_keys if not k.startswith("attack.")]
    axes = _axes_that_move(runs, attack_keys)
    groups: dict[tuple[str, str], Group] = {}
    for run in runs:
        settings = run.settings
        defence = " + ".join(_names(run, *DEFENCES))
        if run.result.aggregation.told_attackers is not None:
            defence += " (told f)"
        if defence:
            defence = ", ".join([defence, *_assignments(run, defence_keys)])
        switches = [key.partition(".")[2] for key in SWITCHES if settings.get(key)]
        name = " ".join([*switches, *_names(run, UPDATE_ATTACK, ATTACK)]) or ATTACK.off
        attack = ", ".join([name, *_assignments(run, attack_keys)])
        labelled = [f"{a}={run.labels[a]}" for a in axes if run.labels.get(a, name) != name]
        title = ", ".join([name, *labelled])
        title = title if axes else attack
        federation = ", ".join(_assignments(run, federation_keys))
        group = groups.setdefault((attack, defence), Group(title, defence, federation, []))
        group.runs.append(run)
    return list(groups.values())


def _names(run: Run, *stages: Stage) -> list[str]:
    return [
        short(name)
        for stage in stages
        for name in chosen_names(run.settings, stage)
        if name != stage.off
    ]


def _axes_that_move(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    """The sweep's axes that name these settings more briefly, or none if they cannot stand in."""

    def decide(axes: Sequence[str]) -> bool:
        named: dict[str, list[str]] = {}
        pairs = [(str([run.labels.get(a) for a in axes]), _assignments(run, keys)) for run in runs]
        return all(named.setdefault(labels, values) == values for labels, values in pairs)

    axes = list(dict.fromkeys(axis for run in runs for axis in run.labels))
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
