"""Runs that differ only in seed."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fbftl_flwr.evaluation.differences import across_seeds
from fbftl_flwr.evaluation.verdict import COMPARISONS
from fbftl_flwr.report.naming import Names, defence_name, names_of, varying_keys
from fbftl_flwr.report.runs import Run
from fbftl_flwr.store.result import Difference, Rate, Result

NO_DEFENCE = "no defence"


@dataclass(frozen=True, eq=False)
class Group:
    attack: str
    defence: str  # Empty when there is none.
    federation: str  # Equal for groups that differ only in attack and defence.
    runs: list[Run]
    undefended_name: str = NO_DEFENCE

    @property
    def defence_name(self) -> str:
        return self.defence or self.undefended_name

    @property
    def told(self) -> bool:
        """Whether the defence was told how many clients attack."""
        return self.runs[0].result.aggregation.told_attackers is not None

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

    def each_seed(self, measure: str) -> list[float]:
        """The attacked model's "success" or "accuracy"."""
        rates = {
            run.seed: run.success if measure == "success" else run.result.accuracies.attacked
            for run in self.runs
        }
        return [rate.rate for rate in rates.values() if rate]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    if not runs:
        return []
    varying = varying_keys(runs)
    members: dict[Names, list[Run]] = {}
    for run in runs:
        exact = names_of(run, varying, labels=False)
        exact = exact if defence_name(run.settings) else exact._replace(defence="")
        members.setdefault(exact, []).append(run)
    shown = [names_of(own[0], varying, labels=True) for own in members.values()]
    attacks, defences, federations = map(
        _distinct, zip(*members, strict=True), zip(*shown, strict=True)
    )
    return [
        Group(
            attacks[exact.attack],
            exact.defence and defences[exact.defence],
            federations[exact.federation],
            own,
            defences.get("") or NO_DEFENCE,
        )
        for exact, own in members.items()
    ]


def _distinct(exact: Sequence[str], shown: Sequence[str]) -> dict[str, str]:
    """One name to show for each exact one. A label that stands for several gets their settings."""
    first = dict(reversed(list(zip(exact, shown, strict=True))))
    uses = Counter(first.values())
    return {own: f"{name} ({own})" if uses[name] > 1 else name for own, name in first.items()}
