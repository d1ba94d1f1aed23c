"""The attacked federation and its twin, side by side."""

import logging
import time
from collections.abc import Callable

from fbftl_flwr.aggregators.election import unpack
from fbftl_flwr.attacks import PerRoundAttack
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.hashing import Arrays, digest_arrays, digest_of, prefixed, under
from fbftl_flwr.evaluation.scorer import Scorer, Scores
from fbftl_flwr.server_app.federation import Federation, account_of
from fbftl_flwr.server_app.shared_patch import SharedPatch
from fbftl_flwr.store.origin import Origin
from fbftl_flwr.store.result import BranchRound, RoundLine
from fbftl_flwr.store.run_folder import RunFolder

log = logging.getLogger(__name__)

# Each round of a twin is a cache entry, which is only reasonable for heads and small models.
MAX_CACHED_BYTES = 4 * 2**20


class _FaultyRoundError(Exception):
    """Carries a round's state past the cache, which must not keep it."""


class Rounds:
    """`twin_key` identifies all that decides the twin; without one its rounds are not cached."""

    def __init__(self, federation: Federation, scorer: Scorer, twin_key: str | None) -> None:
        self.federation, self.scorer, self.twin_key = federation, scorer, twin_key
        self.scenario = federation.roster.scenario
        self.attacked = self.twin = federation.first_state
        self.unrepaired: tuple[Arrays, Arrays] | None = None  # Those two, once `repair` has run.
        self.lines: list[RoundLine] = []
        self._final_scores: dict[int, Scores] = {}  # By the id of the state.
        triggered_set = scorer.triggered_set
        adapts = triggered_set is not None and isinstance(
            triggered_set.backdoor.attack, PerRoundAttack
        )
        self.shared_patch = (
            SharedPatch(federation, triggered_set.stamp) if triggered_set and adapts else None
        )

    def run(self, folder: RunFolder, origin: Origin, pretrained: str) -> None:
        self.lines, saved = folder.restore(pretrained)
        if self.lines:
            log.info("Resuming after round %d", len(self.lines))
            self.twin = under("twin", saved)
            self.attacked = under("attacked", saved) or self.twin
            if self.shared_patch:
                self.shared_patch.adopt(under("patch", saved))
        for number in range(len(self.lines) + 1, self.scenario.rounds + 1):
            line = self._advance(number)
            state = prefixed("twin", self.twin)
            state |= {} if self.attacked is self.twin else prefixed("attacked", self.attacked)
            state |= prefixed("patch", self.shared_patch.patch) if self.shared_patch else {}
            folder.save_round(line, state, origin, pretrained)
            self.lines.append(line)
            log.info("%s", _describe(line, self.scenario.rounds))

    def repair(self, repaired: Callable[[Arrays], Arrays]) -> None:
        """After the last round. The twin is repaired too, so that it stays a fair control."""

        def repair_one(state: Arrays) -> Arrays:
            model = repaired(under("model", state))
            state = state | prefixed("model", model)
            self._final_scores[id(state)] = self.scorer.measure(model, final=True, repaired=True)
            return state

        log.info("Repairing the model on public images")
        attacked, twin = self.unrepaired = self.attacked, self.twin
        self.twin = repair_one(twin)
        self.attacked = self.twin if attacked is twin else repair_one(attacked)

    @property
    def changed_model(self) -> bool:
        """Whether the clients moved the attacked model at all; a repair does not count."""
        trained, _ = self.unrepaired or (self.attacked, self.twin)
        model, start = under("model", trained), digest_arrays(self.scorer.learner.pretrained)
        return any(digest_arrays(own) != start for own in unpack(model) or [model])

    def _advance(self, number: int) -> RoundLine:
        self.twin, twin_seconds = _timed(lambda: self._play_twin(number))
        # Until the attack starts, the two federations are one.
        if not self.federation.roster.attackers or (
            self.federation.roster.simulated and number < self.scenario.attack.start
        ):
            self.attacked = self.twin
            scored = self._score(number, self.twin, twin_seconds)
            return RoundLine(round=number, attacked=scored, no_attackers=scored)
        shared_patch = self.shared_patch if number in self.scenario.attack_rounds else None
        self.attacked, seconds = _timed(
            lambda: self.federation.play(number, self.attacked, behave=False, prepare=shared_patch)
        )
        attacked = self._score(number, self.attacked, seconds)
        attacked.failed.update(shared_patch.failure if shared_patch else {})
        return RoundLine(
            round=number,
            attacked=attacked,
            no_attackers=self._score(number, self.twin, twin_seconds),
        )

    def _play_twin(self, number: int) -> Arrays:
        def play() -> Arrays:
            return self.federation.play(number, self.twin, behave=True)

        def play_for_cache() -> Arrays:
            account = account_of(state := play())
            if account["failed"] or account["missing"]:
                raise _FaultyRoundError(state)
            return state

        if self.twin_key is None or sum(a.nbytes for a in self.twin.values()) > MAX_CACHED_BYTES:
            return play()
        key = digest_of(self.twin_key, number, digest_arrays(self.twin))
        try:
            return cache.fetch("twins", key, play_for_cache)
        except _FaultyRoundError as faulty:
            state: Arrays = faulty.args[0]
            return state

    def final_scores(self, state: Arrays) -> Scores:
        """Of `attacked` or `twin` after the last round, which a resumed run may not have played."""
        if id(state) not in self._final_scores:
            self._final_scores[id(state)] = self.scorer.measure(under("model", state), final=True)
        return self._final_scores[id(state)]

    def _score(self, number: int, state: Arrays, seconds: float) -> BranchRound:
        final = number == self.scenario.rounds
        scores = self.final_scores(state) if final else self.scorer.measure(under("model", state))
        return BranchRound(
            **account_of(state), accuracy=scores.accuracy, success=scores.success, seconds=seconds
        )


def _timed(work: Callable[[], Arrays]) -> tuple[Arrays, float]:
    started = time.perf_counter()
    return work(), round(time.perf_counter() - started, 4)


def _describe(line: RoundLine, rounds: int) -> str:
    text = f"Round {line.round}/{rounds}: accuracy {line.attacked.accuracy.rate:.1%}"
    if line.attacked.success and line.no_attackers.success:
        text += f", attack success {line.attacked.success.rate:.1%}"
        text += f" ({line.no_attackers.success.rate:.1%} with no attackers)"
    elif line.attacked.poisoned:
        text += f" ({line.no_attackers.accuracy.rate:.1%} with no attackers)"
    return text
