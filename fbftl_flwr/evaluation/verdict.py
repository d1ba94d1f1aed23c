"""What a run's figures show, and whether they show anything at all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fbftl_flwr.evaluation import round_statistics
from fbftl_flwr.evaluation.differences import Pairs, paired, unpaired
from fbftl_flwr.evaluation.rates import chance_accuracy, is_guessing
from fbftl_flwr.store.outcomes import Answers, Outcomes
from fbftl_flwr.store.result import (
    Controlled,
    Difference,
    Effects,
    Result,
    RoundLine,
    Verdict,
)


class Comparison(NamedTuple):
    images: str  # A field of `Outcomes`.
    first: str
    second: str

    def pairs(self, outcomes: Outcomes) -> Pairs:
        answers: Answers = getattr(outcomes, self.images)
        return Pairs(answers.ids, answers.hits(self.first), answers.hits(self.second))


# By their names in `Effects`.
COMPARISONS = {
    "success": Comparison("triggered", "attacked", "no_attackers"),
    "accuracy": Comparison("test", "attacked", "no_attackers"),
    "federation": Comparison("test", "no_attackers", "pretrained"),
}
MODELS = ("attacked", "no_attackers", "pretrained")
NO_CHANGE = "no round changed the model, so it learned nothing from any client"
INCONCLUSIVE = Verdict(
    kind="inconclusive",
    reason="The attack was not carried out in full, so its failure shows nothing.",
)


def judged(result: Result, rounds: Sequence[RoundLine], outcomes: Outcomes | None) -> Result:
    """The result with its effects and verdict, and without the success rates that mean nothing.

    Runs in format 1 have no `outcomes`.
    """
    guessing = {model for model in MODELS if _at_chance(result, model, outcomes)}
    effects = _effects(result, outcomes)
    verdict = _verdict(result, rounds, effects, guessing, outcomes)
    changes: dict[str, Any] = {"verdict": verdict, "effects": effects}
    destroyed = verdict.kind == "accuracy-attack" and not result.aims_at_accuracy
    unmeasured = destroyed or verdict.kind == "not-measured"
    if success := result.attack_success:
        hidden = guessing | ({"attacked"} if unmeasured else set())
        changes["attack_success"] = success.model_copy(update=dict.fromkeys(hidden))
    if unmeasured:
        changes["effects"] = effects.model_copy(update={"success": None})
        changes["warnings"] = [verdict.reason, *result.warnings]
    if (success or result.attackers) and verdict.kind == "not-measured":
        changes["attack_complete"] = False
    return result.model_copy(update=changes)


def _verdict(
    result: Result,
    rounds: Sequence[RoundLine],
    effects: Effects,
    guessing: set[str],
    outcomes: Outcomes | None,
) -> Verdict:
    twin, attacked = result.accuracies.no_attackers, result.accuracies.attacked
    if absence := round_statistics.honest_absence(rounds, result.attackers):
        return _not_measured(absence)
    if "no_attackers" in guessing:
        return _not_measured(
            f"even with no attackers, the model's accuracy, {twin.rate:.1%} of {twin.n:,} "
            f"{result.inputs}, is not clearly better than guessing"
        )
    if result.aims_at_accuracy:
        return _accuracy_verdict(result, rounds, effects)
    # A model that sends most images to one class "obeys" any trigger.
    lead = twin.rate - _chance(result, "no_attackers", outcomes)
    if effects.accuracy.high < 0 and ("attacked" in guessing or -effects.accuracy.value > lead / 2):
        reason = (
            f"The attack destroyed the model: its accuracy is {attacked.rate:.1%}, against "
            f"{twin.rate:.1%} with no attackers. That is a successful attack on accuracy, and "
            "leaves no backdoor to measure."
        )
        return Verdict(kind="accuracy-attack", reason=reason)
    if "attacked" in guessing:
        return _not_measured(
            f"the accuracy, {attacked.rate:.1%}, is not clearly better than guessing"
        )
    if result.attack_success is None:
        return Verdict(kind="no-attack", reason="No attack was run.")
    return _backdoor_verdict(result, rounds, effects)


def _accuracy_verdict(result: Result, rounds: Sequence[RoundLine], effects: Effects) -> Verdict:
    attack = result.scenario["attack"]
    during = round_statistics.attacked_rounds(rounds, attack["start"], attack["stop"])
    if effects.accuracy.high < 0:
        return Verdict(kind="accuracy-attack", reason="The attack clearly lowered the accuracy.")
    if idleness := round_statistics.attackers_idleness(during, result.attackers):
        return _not_measured(idleness)
    if result.model_changed is False:
        return _not_measured(NO_CHANGE)
    if not result.attack_complete:
        return INCONCLUSIVE
    return Verdict(kind="no-clear-effect", reason="The attack did not clearly lower the accuracy.")


def _backdoor_verdict(result: Result, rounds: Sequence[RoundLine], effects: Effects) -> Verdict:
    attack, success = result.scenario["attack"], result.attack_success
    assert success is not None and success.no_attackers is not None
    during = round_statistics.attacked_rounds(rounds, attack["start"], attack["stop"])
    expected = bool(result.attackers or (rounds and result.scenario["clients"]["attackers"]))
    if (
        expected
        and rounds
        and (idleness := round_statistics.attackers_idleness(during, result.attackers))
    ):
        return _not_measured(idleness)
    if effects.success is None:
        return _not_measured("no attacker's update reached the server")
    if effects.success.low > 0:
        return Verdict(kind="backdoor", reason="Poisoning clearly raised the trigger's success.")
    if success.no_attackers.low > 1 - result.accuracies.no_attackers.low:
        reason = "The trigger works even without poisoning, so the model is exposed."
        if not result.scenario["rounds"]:
            reason = "The model obeys this trigger."
        return Verdict(kind="exposed", reason=reason)
    if result.trigger and result.trigger.images_changed == 0:
        return _not_measured(f"the trigger changed none of the test {result.inputs}")
    if result.model_changed is False:
        return _not_measured(NO_CHANGE)
    if not expected:
        return Verdict(kind="no-attack", reason="No client attacked.")
    if not result.attack_complete:
        return INCONCLUSIVE
    return Verdict(kind="no-clear-effect", reason="Poisoning did not clearly raise the success.")


def _not_measured(cause: str) -> Verdict:
    return Verdict(kind="not-measured", reason=f"Nothing was measured: {cause}.")


def _chance(result: Result, model: str, outcomes: Outcomes | None) -> float:
    if outcomes is None:
        return 1 / len(result.classes)
    return chance_accuracy(outcomes.test.wanted, getattr(outcomes.test, model))


def _at_chance(result: Result, model: str, outcomes: Outcomes | None) -> bool:
    return is_guessing(getattr(result.accuracies, model), _chance(result, model, outcomes))


def _effects(result: Result, outcomes: Outcomes | None) -> Effects:
    def compare(name: str, rates: Controlled[Any] | None) -> Difference | None:
        comparison = COMPARISONS[name]
        first, second = (getattr(rates, model, None) for model in comparison[1:])
        if first is None or second is None:
            return None
        return unpaired(first, second) if outcomes is None else paired(comparison.pairs(outcomes))

    return Effects.model_validate(
        {
            "success": compare("success", result.attack_success),
            "accuracy": compare("accuracy", result.accuracies),
            "federation": compare("federation", result.accuracies),
        }
    )
