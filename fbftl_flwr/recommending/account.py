"""What became of each attack and defence in the search, and what remains."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fbftl_flwr.recommending.candidates import UNDEFENDED, Attack, Defence
from fbftl_flwr.recommending.confirmation import Confirmation
from fbftl_flwr.recommending.race import MARGIN
from fbftl_flwr.recommending.runner import TrialRunner
from fbftl_flwr.recommending.search import Search
from fbftl_flwr.recommending.threats import LEAST_HARM, Threats, works
from fbftl_flwr.recommending.trials import Trial, as_group, cost, worst
from fbftl_flwr.report.figures import percent
from fbftl_flwr.report.ranking import TOLD
from fbftl_flwr.store.recommendation import CHOSEN, Choice, Entry

NO_TIME = "It was not tried in full, for lack of time."


def _entry(name: str, trials: Sequence[Trial], fate: str, lost: float | None, out: Path) -> Entry:
    trial = worst(trials)
    return Entry(
        name=name,
        runs=len(trials),
        harm=trial.harm if trial else None,
        worst_attack=trial.pairing.attack.name if trial else None,
        accuracy_cost=lost,
        fate=fate,
        folder=trial.run.folder.path.relative_to(out).as_posix() if trial and trial.run else None,
    )


def attack_entries(runner: TrialRunner, threats: Threats) -> list[Entry]:
    def entry(attack: Attack) -> Entry:
        trials = runner.against(UNDEFENDED, [attack])
        if not trials:
            fate = NO_TIME if attack in threats.asked else "It is run only against defences."
        elif trials[0].harm is None:
            fate = "It does not apply: " * trials[0].refused + trials[0].doubt
        elif attack in threats.evasive:
            fate = "It works, mostly without poisoning."
        else:
            fate = "It works." if works(trials[0]) else "It did not clearly work."
        return _entry(attack.name, trials, fate, None, runner.path.parent)

    entries = map(entry, dict.fromkeys([*threats.asked, *threats.every]))
    return sorted(entries, key=lambda own: -own.harm.rate if own.harm else 1)


def defence_entries(search: Search, chosen: Defence | None) -> list[Entry]:
    race, runner = search.full, search.runner
    finishers = [own for own in race.finishers(search.entrants) if own not in search.rejected]
    to_beat = race.bound(finishers[0] if finishers else UNDEFENDED) - MARGIN
    to_beat_poisoning = search.poisoning.bound(finishers[0] if finishers else UNDEFENDED) - MARGIN

    def fate(defence: Defence) -> str:
        if defence == chosen:
            return CHOSEN
        if reason := search.rejected.get(defence) or race.objection(defence):
            return reason
        if defence in finishers:
            return "It met every attack."
        if race.bound(defence) >= to_beat or (
            not defence.slow and search.poisoning.bound(defence) >= to_beat_poisoning
        ):
            return "Dropped early: it was not clearly better than the leader."
        return NO_TIME

    def entry(defence: Defence) -> Entry:
        trials = runner.against(defence)
        price = cost(trials, runner.against(UNDEFENDED))
        lost = price.lost if price else None
        return _entry(defence.name, trials, fate(defence), lost, runner.path.parent)

    # A slow defence is only ever tried together with the leader.
    joined = [own.settings.items() for own in search.entrants if len(own.settings) > 1]
    shown = [
        own
        for own in search.entrants
        if not own.slow or not any(own.settings.items() < other for other in joined)
    ]
    shown.sort(
        key=lambda d: (d != chosen, d not in finishers, not runner.against(d), race.bound(d))
    )
    return list(map(entry, shown))


def remaining_risks(confirmation: Confirmation, choice: Choice) -> Iterator[str]:
    success, accuracy = choice.defended.success, choice.defended.accuracy
    if success and success.attacked.rate >= LEAST_HARM:
        yield (
            f"The attack {success.attack} still succeeds on {percent(success.attacked)}, and on "
            f"{percent(success.no_attackers)} with no attackers."
        )
    before = choice.undefended.success
    if success and before and success.attacked.low > before.attacked.high:
        yield "The defence protects the accuracy, but makes that trigger more successful."
    if accuracy.attacked.high < accuracy.no_attackers.low:
        yield f"The attack {accuracy.attack} still lowers the accuracy."
    if weakened := [t for t in confirmation.defended if t.run and not t.run.result.attack_complete]:
        names = "; ".join(dict.fromkeys(trial.pairing.attack.name for trial in weakened))
        yield f"Faults weakened an attack ({names}), so its figures are the proven bounds."
    met = as_group(confirmation.search.runner.against(confirmation.defence))
    if met.told:
        yield f"The defence {TOLD}; with more attackers than that, it may fail."
    if not any(run.result.adaptive for run in met.runs):
        yield "No attacker who knows the defence could run in this scenario."


def gaps(runner: TrialRunner, attacks: Sequence[Entry], defences: Sequence[Entry]) -> Iterator[str]:
    failed = [t for t in runner.against(UNDEFENDED) if t.harm is None and not t.refused]
    if failed:
        names = "; ".join(trial.pairing.attack.name for trial in failed)
        yield f"These attacks could not be measured, so nothing is known of them: {names}."
    for kind, entries in (("attacks", attacks), ("defences", defences)):
        if names := "; ".join(entry.name for entry in entries if entry.fate == NO_TIME):
            yield f"A larger --budget would try these {kind} in full: {names}."
