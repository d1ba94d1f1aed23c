"""Trying the search's choice again, on fresh seeds and on the test part."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from fbftl_flwr.recommending.candidates import NO_ATTACK, UNDEFENDED, Attack, Defence
from fbftl_flwr.recommending.race import MARGIN
from fbftl_flwr.recommending.runner import TrialRunner
from fbftl_flwr.recommending.search import Search
from fbftl_flwr.recommending.trials import (
    Pairing,
    Trial,
    as_group,
    cautious_figures,
    cost,
    harm_of,
    objection,
    worst,
)
from fbftl_flwr.report.patch_proof import patch_sentences
from fbftl_flwr.report.vote_proof import vote_sentences
from fbftl_flwr.store.recommendation import Choice, Exposure, Worst
from fbftl_flwr.store.result import Seconds

# A gate leaves this much room beyond the intervals, for other seeds.
SLACK = 0.03


@dataclass(frozen=True)
class Confirmation:
    search: Search
    defence: Defence
    seeds: list[int]  # Those on which every trial ended in time.
    defended: list[Trial]
    undefended: list[Trial]
    unattacked: list[Trial]  # Defended and undefended, for their times.

    @classmethod
    def run(
        cls,
        search: Search,
        defence: Defence,
        runner: TrialRunner,
        seeds: Sequence[int],
        deadline: float,
    ) -> "Confirmation":
        sides = (defence, UNDEFENDED)
        attacks = {own: _strongest(search, own) for own in sides}
        # So that what remains can be set beside the same attack with no defence.
        remaining = max(search.runner.against(defence, attacks[defence]), key=_danger)
        attacks[UNDEFENDED] = list(dict.fromkeys([*attacks[UNDEFENDED], remaining.pairing.attack]))
        planned = {
            seed: [Pairing(attack, own, seed) for own in sides for attack in attacks[own]]
            for seed in seeds
        }
        timing = [Pairing(NO_ATTACK, own, seeds[0]) for own in sides]
        planned[seeds[0]] += timing
        runner.run_all([pairing for own in planned.values() for pairing in own], deadline)
        whole = list(takewhile(lambda seed: runner.trials.keys() >= {*planned[seed]}, seeds))
        trials = [runner.trials[p] for seed in whole for p in planned[seed] if p not in timing]
        defended, undefended = ([t for t in trials if t.pairing.defence == own] for own in sides)
        unattacked = [runner.trials[pairing] for pairing in timing if whole]
        return cls(search, defence, whole, defended, undefended, unattacked)

    @property
    def objection(self) -> str | None:
        if failed := [trial for trial in self.unattacked if trial.run is None]:
            return f"A run with no attackers failed: {failed[0].error}"
        if {trial.pairing.seed for trial in self.undefended if trial.harm} != set(self.seeds):
            return "The undefended runs on fresh seeds measured nothing to compare it with."
        most_lost = self.search.full.most_lost
        if reason := objection(self.defended, self.undefended, most_lost, final=True):
            return f"On fresh seeds: {reason}"
        if not self.clearly_lowers(self.search.full.attacks) and not self.clearly_lowers(
            self.search.poisoning.attacks
        ):
            return "On fresh seeds it did not clearly lower the worst case."
        return None

    def clearly_lowers(self, attacks: Collection[Attack]) -> bool:
        """On every seed."""
        for seed in self.seeds:
            after, before = (
                [
                    t.harm
                    for t in side
                    if t.harm and t.pairing.seed == seed and t.pairing.attack in attacks
                ]
                for side in (self.defended, self.undefended)
            )
            if max((h.high for h in after), default=1) >= max((h.low for h in before), default=0):
                return False
        return True

    @property
    def worst_attack(self) -> Attack:
        """The one to guard against: with a trigger if any has one, and carried out in full."""
        trials = [t for t in self.defended if t.run and t.run.result.attack_complete]
        return max(trials or self.defended, key=_danger).pairing.attack

    def choice(self, lines: str | None) -> Choice:
        price, exposure = cost(self.defended, self.undefended), _exposure(self.defended)
        assert price is not None
        with_it, without = (_seconds([trial])[0] for trial in self.unattacked)
        preparing = max(own.pretrain for own in _seconds(self.search.runner.against(self.defence)))
        return Choice(
            defence=self.defence.name,
            settings=dict(self.defence.settings),
            seeds=self.seeds,
            defended=exposure,
            undefended=_exposure(self.undefended),
            accuracy_cost=price.lost,
            seconds=with_it.total - with_it.pretrain,
            seconds_without=without.total - without.pretrain,
            seconds_to_prepare=preparing if self.defence.slow else 0,
            proven=self._proven(),
            requirements=list(self._requirements()),
            lines=lines,
        )

    def _proven(self) -> list[str]:
        trial = worst(t for t in self.defended if t.pairing.attack == self.worst_attack)
        assert trial and trial.run
        return [*vote_sentences(trial.run.result), *patch_sentences(trial.run.result)]

    def _requirements(self) -> Iterator[str]:
        group = as_group(t for t in self.defended if t.pairing.attack == self.worst_attack)
        if success := group.success():
            yield f"success<={min(100, math.ceil(100 * (success.high + SLACK))) / 100:g}"
        yield f"accuracy>={max(0, math.floor(100 * (group.accuracy().low - SLACK))) / 100:g}"


def _danger(trial: Trial) -> tuple[bool, float, float]:
    return bool(trial.run and trial.run.success), trial.success(), harm_of(trial)


def _seconds(trials: Sequence[Trial]) -> list[Seconds]:
    return [trial.run.result.seconds for trial in trials if trial.run]


def _strongest(search: Search, defence: Defence) -> list[Attack]:
    """In the search: the most successful trigger by poisoning, overall, and by knowing the
    defence; and the attack that left the least accuracy."""
    every = [trial for trial in search.runner.against(defence) if trial.harm]
    triggered = [trial for trial in every if trial.run and trial.run.success]
    poisoning = [trial for trial in triggered if trial.pairing.attack in search.poisoning.attacks]
    informed = [trial for trial in triggered if trial.run and trial.run.result.adaptive]
    picks = [max(poisoning, key=Trial.success)] if poisoning else []
    if stronger := [t for t in triggered if all(t.success() > p.success() + MARGIN for p in picks)]:
        picks.append(max(stronger, key=Trial.success))
    if informed and defence != UNDEFENDED:
        picks.append(max(informed, key=Trial.success))
    picks.append(min(every, key=lambda trial: as_group([trial]).accuracy().rate))
    return list(dict.fromkeys(trial.pairing.attack for trial in picks))


def _exposure(trials: Sequence[Trial]) -> Exposure:
    attacks = dict.fromkeys(trial.pairing.attack for trial in trials if trial.harm)
    groups = {a.name: as_group(t for t in trials if t.pairing.attack == a) for a in attacks}
    successes = [
        Worst(attack=name, attacked=success, no_attackers=control)
        for name, group in groups.items()
        if (success := group.rate(lambda result: cautious_figures(result)[0]))
        and (control := group.success("no_attackers"))
    ]
    accuracies = [
        Worst(attack=name, attacked=accuracy, no_attackers=group.accuracy("no_attackers"))
        for name, group in groups.items()
        if (accuracy := group.rate(lambda result: cautious_figures(result)[1]))
    ]
    return Exposure(
        success=max(successes, key=lambda own: own.attacked.rate, default=None),
        accuracy=min(accuracies, key=lambda own: own.attacked.rate),
    )
