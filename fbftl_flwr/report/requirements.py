"""Requirements on a run's figures, as `--require` states them."""

import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from fbftl_flwr.report.cost import answers_as_pretrained
from fbftl_flwr.report.figures import percent
from fbftl_flwr.report.runs import Run
from fbftl_flwr.report.timeline import peak_success
from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.scenario.schema import suggest
from fbftl_flwr.store.result import Difference, Rate, Stored

RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}


def _peak(run: Run) -> Rate | None:
    """The final model counts too, since it may have been repaired after the last round."""
    peak = peak_success(run.result, run.rounds)
    return run.success and max(run.success, peak[1] if peak else run.success, key=lambda r: r.high)


def _accuracy_lost(run: Run) -> Difference | None:
    if not run.result.attackers or run.result.effects is None:
        return None
    added = run.result.effects.accuracy
    return Difference(value=-added.value, n=added.n, low=-added.high, high=-added.low)


def _proven_success(run: Run) -> Rate | None:
    if (proofs := run.result.certificate) is None:
        return None
    bounds = [proofs.clients.success_bound] if proofs.clients else []
    if proofs.patch:  # The run's own triggers need not fit in the square.
        bounds += [proofs.patch.success_bound, proofs.patch.mask_bound]
    # Each bound has its own attacker in mind, so the weakest decides.
    return max(filter(None, bounds), key=lambda bound: bound.high, default=None)


def _proven_accuracy(run: Run) -> Rate | None:
    proof = run.result.certificate and run.result.certificate.clients
    return proof.accuracy if proof else None


FIGURES: dict[str, Callable[[Run], Rate | Difference | None]] = {
    "success": lambda run: run.success,
    "peak-success": _peak,
    "success-added": lambda run: run.result.effects.success if run.result.effects else None,
    "proven-success": _proven_success,
    "accuracy": lambda run: run.result.accuracies.attacked,
    "accuracy-lost": _accuracy_lost,
    "proven-accuracy": _proven_accuracy,
}


class Check(Stored):
    requirement: str
    passed: bool
    compared: float | None  # The cautious end of the interval; None if nothing was measured.
    reason: str

    def __str__(self) -> str:
        return f"{'Met' if self.passed else 'NOT MET'}: {self.requirement}. {self.reason}"


class Requirement(NamedTuple):
    text: str
    figure: str
    relation: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        plain = "".join(text.split()).lower().replace("≤", "<=").replace("≥", ">=")
        if not (parts := re.fullmatch(r"([a-z_-]+)([<>]=?)([^=<>]+)", plain)):
            raise InputError(
                f"--require {brief(text, 60)}: expected a figure and its limit in quotes, as in "
                "'success<=0.1'"
            )
        if (figure := parts[1].replace("_", "-")) not in FIGURES:
            raise InputError(f"--require: {figure!r} is no figure; {suggest(figure, FIGURES)}")
        return cls(plain, figure, parts[2], parse_share(parts[3], f"--require {plain}"))

    def check(self, run: Run) -> Check:
        figure = FIGURES[self.figure](run)
        if (doubt := _doubt(run, self.figure)) or figure is None:
            reason = doubt or f"This run has no {self.figure}. {run.verdict.reason}"
            return Check(requirement=self.text, passed=False, compared=None, reason=reason)
        value = figure.rate if isinstance(figure, Rate) else figure.value
        word, end = ("high", figure.high) if "<" in self.relation else ("low", figure.low)
        holds = RELATIONS[self.relation]
        reason = (
            f"It is {percent(value)} of {figure.n:,} samples, and could be as {word} as "
            f"{percent(end)}."
        )
        if holds(value, self.limit) and not holds(end, self.limit):
            reason += " More test samples would narrow that interval."
        passed = holds(end, self.limit)
        return Check(requirement=self.text, passed=passed, compared=end, reason=reason)


def parse_share(text: str, option: str) -> float:
    number = re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?) ?(%?)", text.strip())
    if not number or (share := float(number[1]) / (100 if number[2] else 1)) > 1:
        raise InputError(f"{brief(option, 80)}: expected a share from 0 to 1, as in 0.1 or 10%")
    return share


def _doubt(run: Run, figure: str) -> str | None:
    """Why no figure of this run, or not this one, can show that the federation is safe."""
    result = run.result
    if run.verdict.kind == "not-measured":
        return run.verdict.reason
    if result.attack_complete is False:
        return "The attack was not carried out in full, so a good figure shows nothing."
    if not result.scenario["rounds"]:
        return None
    if result.model_changed is False or answers_as_pretrained(run):
        return "The model gives the pre-trained model's answers, so it learned nothing."
    if "success" in figure and result.attack_success and not result.attackers:
        return "No client attacked."
    return None
