"""Defences under which an attack does better than with none."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fbftl_flwr.evaluation.differences import Pairs, across_seeds, paired, unpaired
from fbftl_flwr.report.figures import percent
from fbftl_flwr.report.groups import Group
from fbftl_flwr.report.runs import Run
from fbftl_flwr.store.result import Difference

# A change that may be chance is still mentioned from this size on.
NOTABLE = 0.03


class Backfire(NamedTuple):
    attack: str
    measure: str
    before: float
    after: float
    clear: bool

    def __str__(self) -> str:
        change = f"from {percent(self.before)} to {percent(self.after)}"
        if self.measure == "success":
            return f"raises the success of {self.attack} {change}"
        return f"lowers the accuracy under {self.attack} {change}"


def backfire_of(trials: Sequence[Group], peers: Sequence[Group]) -> Backfire | None:
    """The clearest and largest among one defence's `trials`."""
    plain = {group.attack: group for group in peers if not group.defence}
    found = [_compare(g, plain[g.attack]) for g in trials if g.defence and g.attack in plain]
    return max(filter(None, found), key=lambda b: (b.clear, abs(b.after - b.before)), default=None)


def _compare(defended: Group, plain: Group) -> Backfire | None:
    """On the seeds on which both were measured."""
    measure = "success" if defended.runs[0].result.attack_success else "accuracy"
    ours, theirs = (
        {run.seed: run for run in group.runs if run.success or measure == "accuracy"}
        for group in (defended, plain)
    )
    if not (seeds := [seed for seed in ours if seed in theirs]):
        return None
    changes = [_change(ours[seed], theirs[seed], measure) for seed in seeds]
    change = across_seeds(changes, None, new_seeds=False)
    before = float(np.mean(plain.only(lambda run: run.seed in seeds).each_seed(measure)))
    rise, least = (
        (change.value, change.low) if measure == "success" else (-change.value, -change.high)
    )
    if least <= 0 and rise < NOTABLE:
        return None
    return Backfire(defended.attack, measure, before, before + change.value, least > 0)


def _change(ours: Run, theirs: Run, measure: str) -> Difference:
    part = "triggered" if measure == "success" else "test"
    first, second = (getattr(run.outcomes, part, None) for run in (ours, theirs))
    if first and second and np.array_equal(first.ids, second.ids):
        return paired(Pairs(first.ids, first.hits("attacked"), second.hits("attacked")))
    return unpaired(*(run.success or run.result.accuracies.attacked for run in (ours, theirs)))
