"""One attack against one defence, and the harm that it did."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fbftl_flwr.recommending.candidates import Attack, Defence
from fbftl_flwr.report.cost import Cost, cost_of
from fbftl_flwr.report.figures import points
from fbftl_flwr.report.groups import Group
from fbftl_flwr.report.runs import Run
from fbftl_flwr.store.result import Rate, Result


class Pairing(NamedTuple):
    attack: Attack
    defence: Defence
    seed: int


@dataclass(frozen=True, eq=False)
class Trial:
    pairing: Pairing
    run: Run | None
    error: str = ""
    refused: bool = False  # Whether the error says that it does not apply, not that it failed.

    @cached_property
    def harm(self) -> Rate | None:
        """The trigger's success or the share of right answers lost, whichever is more. None if the
        trial shows nothing."""
        if self.run is None or self.run.verdict.kind == "not-measured":
            return None
        result = self.run.result
        success, accuracy = cautious_figures(result)
        if accuracy is None:
            return None
        clean = result.accuracies.no_attackers.rate
        rate, low, high = (
            max(0, 1 - value / clean) for value in (accuracy.rate, accuracy.high, accuracy.low)
        )
        lost = Rate(rate=rate, n=accuracy.n, low=low, high=high)
        return success if success and success.rate >= lost.rate else lost

    @property
    def doubt(self) -> str:
        """Why it has no `harm`."""
        if self.run is None:
            return self.error
        if self.run.verdict.kind == "not-measured":
            return self.run.verdict.reason
        return " ".join(["The attack was not carried out in full.", *self.run.result.warnings[:1]])

    def success(self, model: str = "attacked") -> float:
        rate = self.run and getattr(self.run.result.attack_success, model, None)
        return rate.rate if rate else 0.0

    @property
    def seconds(self) -> float:
        """What another trial of this attack would take."""
        return self.run.result.seconds.total - self.run.result.seconds.pretrain if self.run else 0


def cautious_figures(result: Result) -> tuple[Rate | None, Rate | None]:
    """The success and the accuracy. A weakened attack shows neither, unless a proof says what any
    attack by its clients could have done."""
    if result.attack_complete:
        success = result.attack_success
        return success.attacked if success else None, result.accuracies.attacked
    proof = result.certificate.clients if result.certificate else None
    if proof is None or proof.adapted_triggers:
        return None, None
    return proof.success_bound, proof.accuracy


def worst(trials: Iterable[Trial]) -> Trial | None:
    return max((trial for trial in trials if trial.harm), key=harm_of, default=None)


def harm_of(trial: Trial | None) -> float:
    return trial.harm.rate if trial and trial.harm else 0.0


def as_group(trials: Iterable[Trial], defence: str = "") -> Group:
    return Group("", defence, "", [trial.run for trial in trials if trial.run and trial.harm])


def cost(defended: Sequence[Trial], undefended: Sequence[Trial]) -> Cost | None:
    return cost_of(as_group(defended, "defended"), [as_group(undefended)])


def objection(
    defended: Sequence[Trial], undefended: Sequence[Trial], most_lost: float, *, final: bool
) -> str | None:
    """Why these trials rule their defence out. With `final`, no more of them will come."""
    for trial in defended:
        if trial.refused:
            return f"It does not apply: {trial.error}"
        if trial.harm is None:
            return f"It could not be judged against {trial.pairing.attack.name}: {trial.doubt}"
    if (price := cost(defended, undefended)) is None:
        return None
    if round(price.lost, 9) > most_lost:
        return f"It costs {points(price.lost)} of accuracy."
    return "It is no better than not federating." if final and price.worthless else None
