"""The order in which defences are raced: quick ones alone, then pairs, then slow ones."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from fbftl_flwr.recommending.candidates import UNDEFENDED, Defence
from fbftl_flwr.recommending.race import MARGIN, Race
from fbftl_flwr.recommending.runner import TrialRunner
from fbftl_flwr.recommending.threats import Threats
from fbftl_flwr.recommending.trials import harm_of, worst

# Shares of the time budget. The rest is for the confirmation.
THREATS_END, SINGLES_HURRY, HURRY, SEARCH_END = 0.35, 0.5, 0.6, 0.8
# With less time left, a defence that the server must train would only be stopped halfway.
SLOW_SECONDS = 120


@dataclass(frozen=True)
class Budget:
    start: float  # On the monotonic clock.
    seconds: float

    def at(self, share: float) -> float:
        return self.start + share * self.seconds


class Search:
    def __init__(
        self, runner: TrialRunner, threats: Threats, singles: Sequence[Defence], most_lost: float
    ) -> None:
        self.runner, self.singles = runner, singles
        self.poisoning = Race(runner, threats.poisoning or threats.every, most_lost)
        self.full = Race(runner, threats.every, most_lost)
        self.entrants = list(singles)  # Every defence that was considered, pairs included.
        self.rejected: dict[Defence, str] = {}  # On fresh seeds, with the reason.

    def best(self, budget: Budget) -> Defence | None:
        """It may be called again after a rejection, and then repeats no trial."""
        singles = [own for own in self.singles if own not in self.rejected]
        hurry, end = budget.at(HURRY), budget.at(SEARCH_END)
        quick, finishers = [own for own in singles if not own.slow], list[Defence]()
        while leader := self._best_against_poisoning(quick, budget):
            finishers = self.full.run([leader], hurry, end)
            if not self.full.objection(leader):
                break
        leader = finishers[0] if finishers and self._helps(finishers[0]) else UNDEFENDED
        if self.full.bound(leader) > MARGIN and hurry - time.monotonic() > SLOW_SECONDS:
            slow = self._added_to(leader, [own for own in singles if own.slow])
            finishers = self.full.run([*finishers, *slow], hurry, end)
        return next(filter(self._helps, finishers), None)

    def _best_against_poisoning(self, quick: Sequence[Defence], budget: Budget) -> Defence | None:
        """A trigger that needs no poisoning would make all of these look equally bad."""
        race, times = self.poisoning, (budget.at(SINGLES_HURRY), budget.at(SEARCH_END))
        finishers = race.run(quick, *times)
        if finishers and self._poisoning_still_helps(leader := finishers[0]):
            sound = [own for own in quick if self.runner.against(own) and not race.objection(own)]
            sound.sort(key=race.bound, reverse=True)
            best_of_stage = {next(iter(own.settings)): own for own in sound}
            finishers = race.run(
                [leader, *self._added_to(leader, [*best_of_stage.values()])], *times
            )
        return next(iter(finishers), None)

    def _added_to(self, leader: Defence, others: Sequence[Defence]) -> list[Defence]:
        pairs = [pair for own in others if (pair := leader.joined(own))]
        self.entrants += [pair for pair in pairs if pair not in self.entrants]
        return [pair for pair in pairs if pair not in self.rejected]

    def _poisoning_still_helps(self, defence: Defence) -> bool:
        """Otherwise nothing that judges clients or their updates can lower its worst case."""
        trials = self.runner.against(defence, self.poisoning.attacks)
        unaided = max(trial.success("no_attackers") for trial in trials)
        return harm_of(worst(trials)) > unaided + MARGIN

    def _helps(self, defence: Defence) -> bool:
        races = (self.full, self.poisoning)
        return any(race.bound(defence) < race.bound(UNDEFENDED) - MARGIN for race in races)
