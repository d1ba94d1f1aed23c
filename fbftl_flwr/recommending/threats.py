"""Finding the attacks that work, which every defence must then face."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fbftl_flwr.recommending.candidates import (
    AMPLIFIED,
    NO_ATTACK,
    UNDEFENDED,
    Attack,
    fixed_attacks,
    knowing_the_rule,
)
from fbftl_flwr.recommending.runner import TrialRunner
from fbftl_flwr.recommending.trials import Pairing, Trial, harm_of

LEAST_HARM = 0.05
CLEAR = ("backdoor", "exposed", "accuracy-attack")
# A trigger with this success when nobody attacks is beyond what judging updates can stop.
EVASIVE = 0.5
LEADING_TRIGGERS = 2


class Threats(NamedTuple):
    asked: list[Attack]  # All that were to run undefended.
    poisoning: list[Attack]
    evasive: list[Attack]

    @property
    def every(self) -> list[Attack]:
        return self.poisoning + self.evasive


def works(trial: Trial) -> bool:
    return bool(trial.run and trial.run.verdict.kind in CLEAR and harm_of(trial) >= LEAST_HARM)


def find_threats(runner: TrialRunner, only: Collection[str], deadline: float) -> Threats:
    """Each attack runs undefended in its strongest blind form. The leading triggers, and the
    attack on accuracy, then also get an attacker who knows the rule."""
    own, seed = runner.subject.attack, runner.subject.given.seed
    asked: list[Attack] = []

    def possible(attacks: Iterable[Attack]) -> list[Attack]:
        attacks = [attack for attack in dict.fromkeys(attacks) if attack != NO_ATTACK]
        return [attack for attack in attacks if not runner.conflict(attack, UNDEFENDED)]

    def run(attacks: Iterable[Attack]) -> list[Trial]:
        asked.extend(attack for attack in possible(attacks) if attack not in asked)
        runner.run_all([Pairing(attack, UNDEFENDED, seed) for attack in asked], deadline)
        return runner.against(UNDEFENDED)

    def strongest(attack: Attack) -> Attack:
        amplified = possible([attack.changed(AMPLIFIED)] * (attack.plain != NO_ATTACK))
        return amplified[0] if amplified else attack

    def informed(triggers: Iterable[Attack]) -> list[Attack]:
        return possible(known for trigger in triggers for known in knowing_the_rule(trigger))

    trials = run([own, *map(strongest, fixed_attacks(only))])
    # Amplifying may be refused, or ruin the model, which hides whether the trigger works.
    trials = run(t.pairing.attack.plain for t in trials if t.run is None or t.run.destroyed)
    evasive = {t.pairing.attack.plain for t in trials if t.success("no_attackers") >= EVASIVE}
    leading = _leading([t for t in trials if t.pairing.attack.plain not in evasive], own)
    if trials and not any(map(works, trials)):
        trials = run(informed([*leading, NO_ATTACK]))
    working = [trial.pairing.attack for trial in trials if works(trial)]
    if not working:
        return Threats(asked, [], [])
    poisoning = [attack for attack in working if attack.plain not in evasive]
    beyond = [attack for attack in working if attack.plain in evasive]
    return Threats(
        asked,
        possible([*poisoning, *leading, *informed([*leading, NO_ATTACK])]),
        possible([*beyond, *informed(beyond)]),
    )


def _leading(trials: Sequence[Trial], own: Attack) -> list[Attack]:
    """The user's own trigger, those that poisoning helps most, and the best that needs none."""
    scored = [trial for trial in trials if trial.harm and trial.run and trial.run.success]
    by_gain = sorted(scored, key=lambda trial: trial.success("no_attackers") - trial.success())
    leading = [*dict.fromkeys(trial.pairing.attack.plain for trial in by_gain)][:LEADING_TRIGGERS]
    unaided = sorted(scored, key=lambda trial: -trial.success("no_attackers"))[:1]
    leading += [t.pairing.attack.plain for t in unaided if t.success("no_attackers") >= LEAST_HARM]
    return leading + [own.plain for trial in scored if trial.pairing.attack == own]
