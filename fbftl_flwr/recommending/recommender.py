"""A recommendation's steps in order: threats, search, confirmation, and its files."""

import logging
import math
import time
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from fbftl_flwr.disk.files import write_bytes, write_json
from fbftl_flwr.recommending import account
from fbftl_flwr.recommending.candidates import UNDEFENDED, single_defences
from fbftl_flwr.recommending.confirmation import Confirmation
from fbftl_flwr.recommending.pasting import lines_to_paste
from fbftl_flwr.recommending.runner import TrialRunner
from fbftl_flwr.recommending.search import SEARCH_END, THREATS_END, Budget, Search
from fbftl_flwr.recommending.subject import DEFAULT_ATTACK, HOLDOUT, Subject
from fbftl_flwr.recommending.threats import Threats, find_threats
from fbftl_flwr.recommending.workers import Workers
from fbftl_flwr.report.figures import points
from fbftl_flwr.report.page import write_report
from fbftl_flwr.report.repeating import as_toml, changed_settings
from fbftl_flwr.runtime.compute import pick_device
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store import recommendation as stored
from fbftl_flwr.store.recommendation import Kind, Recommendation
from fbftl_flwr.store.run_folder import RunFolder, exclusive
from fbftl_flwr.sweeps.grid import Cell
from fbftl_flwr.sweeps.machine import cell_environments
from fbftl_flwr.sweeps.status import CellStatus

log = logging.getLogger(__name__)

# The default budget is the longer of so many seconds and the time of so many quick runs.
LEAST_SECONDS, RUNS = 165, 200
MOST_WORKERS = 8  # More would mostly run trials that the race turns out not to need.
FRESH_SEEDS, MOST_CONFIRMATIONS = 2, 3


class Request(NamedTuple):
    started: float
    budget: float | None
    most_lost: float
    attacks: Collection[str]
    defences: Collection[str]
    workers: int | None


class Decision(NamedTuple):
    kind: Kind
    reason: str
    confirmation: Confirmation | None = None


class Recommender:
    def __init__(self, subject: Subject, request: Request, path: Path) -> None:
        self.subject, self.request, self.path = subject, request, path
        self.held_out = subject.samples_to_hold_out()
        self.budget = Budget(request.started, request.budget or math.inf)

    def run(self) -> Recommendation:
        given = self.subject.given
        on_gpu = pick_device(given.device).type == "cuda"
        cells = [CellStatus(Cell({}, given), RunFolder(self.path), on_gpu)] * MOST_WORKERS
        environments = cell_environments(cells, self.request.workers)
        with exclusive(self.path), closing(Workers(environments)) as workers:
            # Every seed shares one pre-trained model: the one that is to be defended.
            shared = {"pretrain.seed": given.pretrain_seed}
            searching, confirming = (
                TrialRunner(self.subject, workers, self.path / name, shared | {HOLDOUT: held})
                for name, held in ((stored.SEARCH, self.held_out), (stored.CONFIRMATION, 0))
            )
            result = self.decide(searching, confirming)
            self._write(result)
        return result

    def decide(self, searching: TrialRunner, confirming: TrialRunner) -> Recommendation:
        log.info("Finding the attacks that work")
        threats = find_threats(searching, self.request.attacks, self.budget.at(THREATS_END))
        times = [trial.run.result.seconds for trial in searching.trials.values() if trial.run]
        if self.request.budget is None:
            quickest = min((own.rounds for own in times), default=0)
            needed = RUNS * quickest + max((own.pretrain for own in times), default=0)
            self.budget = Budget(self.request.started, max(LEAST_SECONDS, needed))
        singles = single_defences(self.request.defences)
        own = self.subject.defence
        if own != UNDEFENDED and own.name not in [single.name for single in singles]:
            singles.insert(0, own)
        search = Search(searching, threats, singles, self.request.most_lost)
        decision = self._without_search(searching, threats)
        if decision is None:
            log.info("Trying defences, within %.0f s in all", self.budget.seconds)
            decision = self._choose(search, confirming)
        else:
            search.entrants.clear()
        return self._result(decision, search, threats, len(confirming.trials))

    def _without_search(self, runner: TrialRunner, threats: Threats) -> Decision | None:
        trials, own = runner.against(UNDEFENDED), self.subject.attack
        failed = [trial for trial in trials if trial.harm is None and not trial.refused]
        for mine in runner.against(UNDEFENDED, [own]):
            unsuited = own == DEFAULT_ATTACK and any(t.run and t.run.success for t in trials)
            if mine.refused and not unsuited:
                raise InputError(mine.error)
            if mine in failed:
                reason = f"The scenario's own attack, {own.name}, was not measured. {mine.doubt}"
                return Decision("not-measured", reason)
        if threats.every:
            return None
        if len(trials) < len(threats.asked):
            return Decision("out-of-time", "Time ran out before any attack had worked.")
        if not any(trial.harm for trial in trials):
            causes = [trial.doubt for trial in failed or trials]
            return Decision("not-measured", " ".join(["No attack could be measured.", *causes[:1]]))
        reason = (
            "No attack clearly worked, so there is nothing to choose a defence by. That is no "
            "all-clear: more attackers, more rounds or another attack may succeed."
        )
        return Decision("no-attack-works", reason)

    def _choose(self, search: Search, confirming: TrialRunner) -> Decision:
        for attempt in range(MOST_CONFIRMATIONS):
            if (defence := search.best(self.budget)) is None:
                break
            log.info("Confirming %s on fresh seeds", defence.name)
            first = self.subject.given.seed + 1 + attempt * FRESH_SEEDS
            seeds = range(first, first + FRESH_SEEDS)
            confirmation = Confirmation.run(search, defence, confirming, seeds, self.budget.at(1))
            if not confirmation.seeds:
                reason = f"Time ran out before the best so far, {defence.name}, was confirmed."
                return Decision("out-of-time", reason)
            if objection := confirmation.objection:
                search.rejected[defence] = objection
            elif confirmation.clearly_lowers(search.full.attacks):
                return Decision("recommended", f"Switch on {defence.name}.", confirmation)
            else:
                reason = (
                    f"No defence that was tried clearly lowers the worst case, which needs no "
                    f"poisoning. Against poisoning, switch on {defence.name}."
                )
                return Decision("partial", reason, confirmation)
        untried = all(own.slow and not search.runner.against(own) for own in search.entrants)
        if untried or time.monotonic() > self.budget.at(SEARCH_END):
            return Decision("out-of-time", "Time ran out before any defence was found to help.")
        reason = (
            "Nothing helps: no defence that was tried clearly lowers the worst case within the "
            f"limit of {points(self.request.most_lost)} of accuracy."
        )
        return Decision("nothing-helps", reason)

    def _result(
        self, decision: Decision, search: Search, threats: Threats, confirming_runs: int
    ) -> Recommendation:
        choice, scenario, remains, chosen = None, None, [], None
        if confirmation := decision.confirmation:
            chosen = confirmation.defence
            guarded = self.subject.scenario(confirmation.worst_attack, chosen, {HOLDOUT: 0})
            # An app decides its own rounds, so the file must not name them.
            unset = {"rounds": Scenario().rounds} if self.subject.project else {}
            scenario = guarded.model_dump(mode="json") | unset
            choice = confirmation.choice(lines_to_paste(guarded) if self.subject.project else None)
            remains = list(account.remaining_risks(confirmation, choice))
        attacks = account.attack_entries(search.runner, threats)
        defences = account.defence_entries(search, chosen)
        return Recommendation(
            kind=decision.kind,
            reason=decision.reason,
            choice=choice,
            remains=[*remains, *account.gaps(search.runner, attacks, defences)],
            attacks=attacks,
            defences=defences,
            app=self.subject.project is not None,
            scenario=scenario,
            held_out=self.held_out,
            runs=len(search.runner.trials) + confirming_runs,
            seconds=time.monotonic() - self.request.started,
            budget=self.budget.seconds,
        )

    def _write(self, result: Recommendation) -> None:
        write_json(self.path / stored.RECOMMENDATION_FILE, result.model_dump(mode="json"))
        if result.scenario is not None:
            text = "# The recommended defence, and the attack that did best against it.\n"
            text += as_toml(changed_settings(result.scenario))
            write_bytes(self.path / stored.SCENARIO_FILE, text.encode())
        write_report(self.path)
