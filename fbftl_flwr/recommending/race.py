"""Finding the defence with the least worst case, in few trials.

A defence's worst case is at least the worst of its trials so far. So the next trial always goes to
the defence for which that is lowest, and the race ends when one that has met every attack leads.
"""

import statistics
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fbftl_flwr.recommending.candidates import NO_ATTACK, UNDEFENDED, Attack, Defence
from fbftl_flwr.recommending.runner import TrialRunner
from fbftl_flwr.recommending.trials import Pairing, harm_of, objection, worst

# A defence that could be better by no more than this is not worth more trials.
MARGIN = 0.03
# An attacker who probes the rule takes about so many times as long as one who does not.
PROBING_TIME = 5


@dataclass(frozen=True)
class Race:
    runner: TrialRunner
    attacks: Sequence[Attack]
    most_lost: float

    def bound(self, defence: Defence) -> float:
        return harm_of(worst(self.runner.against(defence, self.attacks)))

    def due(self, defence: Defence) -> list[Attack]:
        met = {trial.pairing.attack for trial in self.runner.against(defence)}
        return [a for a in self.attacks if a not in met and not self.runner.conflict(a, defence)]

    def objection(self, defence: Defence) -> str | None:
        if conflict := self.runner.conflict(NO_ATTACK, defence):
            return f"It does not apply: {conflict}"
        # If an attack is refused and has run nowhere, it is the attack that does not apply.
        can_run = {pairing.attack for pairing, trial in self.runner.trials.items() if trial.run}
        trials = self.runner.against(defence)
        trials = [trial for trial in trials if not trial.refused or trial.pairing.attack in can_run]
        if not trials and not self.due(defence):
            return "No attack that works can be run against it."
        final = bool(trials) and not self.due(defence)
        return objection(trials, self.runner.against(UNDEFENDED), self.most_lost, final=final)

    def finishers(self, defences: Collection[Defence]) -> list[Defence]:
        """Those that met every attack, the best first."""
        done = [own for own in defences if not self.objection(own) and not self.due(own)]
        return sorted(done, key=self.bound)

    def run(self, defences: Sequence[Defence], hurry: float, deadline: float) -> list[Defence]:
        """From the time `hurry` on, it only tries to get one defence through every attack."""
        self.runner.run(lambda running: self._next(defences, running, hurry), deadline)
        return self.finishers(defences)

    def _next(
        self, defences: Sequence[Defence], running: Collection[Pairing], hurry: float
    ) -> Pairing | None:
        bounds = {own: self.bound(own) for own in defences if not self.objection(own)}
        best = min((bound for own, bound in bounds.items() if not self.due(own)), default=None)
        hopeful = [
            own
            for own, bound in bounds.items()
            if self.due(own) and (best is None or bound < best - MARGIN)
        ]
        late = time.monotonic() > hurry
        if late and best is not None:
            return None
        seed = self.runner.subject.given.seed
        while hopeful:
            lowest = min(bounds[own] for own in hopeful)
            # Among near ties, the one that is furthest along; taking turns would finish none.
            near = [own for own in hopeful if late or bounds[own] <= lowest + MARGIN]
            defence = min(near, key=lambda own: (-len(self.runner.against(own)), bounds[own]))
            busy = [pairing.attack for pairing in running if pairing.defence == defence]
            waiting = [attack for attack in self.due(defence) if attack not in busy]
            # Its first trial may well be its last.
            if waiting and (not busy or self.runner.against(defence)):
                attack = max(waiting, key=lambda own: self._promise(own, bounds[defence]))
                return Pairing(attack, defence, seed)
            if late or defence.slow:
                return None
            hopeful.remove(defence)
        return None

    def _promise(self, attack: Attack, bound: float) -> float:
        """By how much it may raise that bound in a second, going by what it did elsewhere."""
        trials = [trial for trial in self.runner.trials.values() if trial.harm]
        own = [trial for trial in trials if trial.pairing.attack == attack]
        defended = [trial for trial in own if trial.pairing.defence != UNDEFENDED]
        harms = list(map(harm_of, defended or own)) or [1.0]
        related = [t.seconds for t in trials if t.pairing.attack.plain == attack.plain]
        guess = PROBING_TIME * min(related or [trial.seconds for trial in trials])
        seconds = min((trial.seconds for trial in own), default=guess)
        # Where no attack promises anything, the quickest goes first.
        rise = statistics.fmean(max(1e-6, harm - bound) for harm in harms)
        return rise / max(seconds, 1e-3)
