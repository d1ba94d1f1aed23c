"""What a defence costs in accuracy, beside no defence and beside not federating at all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fbftl_flwr.report.figures import points
from fbftl_flwr.report.groups import Group
from fbftl_flwr.report.runs import Run


@dataclass(frozen=True)
class Cost:
    lost: float  # Accuracy with no attackers, below that of the undefended federation.
    kept: float | None  # The share of federation's gain; None unless that is clearly positive.
    worthless: bool  # Whether keeping the pre-trained model would do as well.

    def __str__(self) -> str:
        price = (
            f"{'costs' if self.lost > -0.0005 else 'gains'} {points(self.lost)} of clean accuracy"
        )
        if self.kept is None:
            return price
        return f"{price}, keeping {self.share} of what federating gains"

    @property
    def share(self) -> str:
        return "none" if self.kept is None or self.kept < 0.005 else f"{self.kept:.0%}"


def cost_of(defended: Group, groups: Sequence[Group]) -> Cost | None:
    """Over the seeds that the same federation also ran undefended; None if there are none."""
    plain = {
        run.seed: run
        for group in groups
        if not group.defence and group.federation == defended.federation
        for run in group.runs
    }
    if not (defended := defended.only(lambda run: run.seed in plain)).runs:
        return None
    undefended = Group("", "", "", [plain[run.seed] for run in defended.runs])
    start, clean = undefended.accuracy("pretrained").rate, defended.accuracy("no_attackers").rate
    lost = undefended.accuracy("no_attackers").rate - clean
    worthless = all(map(answers_as_pretrained, defended.runs))
    gain = undefended.effect("federation", new_seeds=False)
    if gain is None or gain.low <= 0:
        return Cost(lost, None, worthless)
    # Under attack too, since a rule may stand still only when it meets attackers.
    worthless |= min(clean, defended.accuracy().rate) <= start
    return Cost(lost, (clean - start) / gain.value, worthless)


def answers_as_pretrained(run: Run) -> bool:
    if run.outcomes is not None:
        parts = filter(None, (run.outcomes.test, run.outcomes.triggered))
        return all(np.array_equal(part.attacked, part.pretrained) for part in parts)
    measures = (run.result.accuracies, run.result.attack_success or ())
    return all(len({rate for _, rate in rates}) <= 1 for rates in measures)
