"""Running trials into a folder that is laid out as a sweep's."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from fbftl_flwr.recommending.candidates import ATTACK_OFF, DEFENCE_OFF, NO_ATTACK, Attack, Defence
from fbftl_flwr.recommending.subject import Subject
from fbftl_flwr.recommending.trials import Pairing, Trial
from fbftl_flwr.recommending.workers import Workers
from fbftl_flwr.report.figures import percent
from fbftl_flwr.report.runs import Run
from fbftl_flwr.runtime.errors import FbftlError, InputError, brief
from fbftl_flwr.store.sweep_folder import CELLS, CellEntry, write_index
from fbftl_flwr.sweeps.grid import Cell

log = logging.getLogger(__name__)

LABELLED = {"attack": list(ATTACK_OFF), "defence": list(DEFENCE_OFF)}

# Given the pairings that are running, the next to start; None if there is none for now.
Chooser = Callable[[Collection[Pairing]], Pairing | None]


class TrialRunner:
    def __init__(
        self, subject: Subject, workers: Workers, path: Path, settings: Mapping[str, Any]
    ) -> None:
        """Every trial gets `settings`."""
        self.subject, self.workers, self.path, self.settings = subject, workers, path, settings
        self.trials: dict[Pairing, Trial] = {}
        self._cells: dict[Pairing, CellEntry] = {}
        self._conflicts: dict[tuple[Attack, Defence], str | None] = {}

    def conflict(self, attack: Attack, defence: Defence) -> str | None:
        """Why the two cannot run together, as far as their settings show."""
        if (attack, defence) not in self._conflicts:
            self._conflicts[attack, defence] = None
            try:
                self.subject.scenario(attack, defence, self.settings)
            except InputError as error:
                self._conflicts[attack, defence] = brief(error)
        return self._conflicts[attack, defence]

    def against(self, defence: Defence, attacks: Collection[Attack] | None = None) -> list[Trial]:
        return [
            trial
            for (attack, own, _), trial in self.trials.items()
            if own == defence and (attacks is None or attack in attacks)
        ]

    def run_all(self, pairings: Sequence[Pairing], deadline: float) -> None:
        def following(running: Collection[Pairing]) -> Pairing | None:
            return next((p for p in pairings if p not in self.trials and p not in running), None)

        self.run(following, deadline)

    def run(self, choose: Chooser, deadline: float) -> None:
        """Until `choose` has no more, or the monotonic clock reaches the deadline."""
        running: dict[Future[None], Pairing] = {}
        while (left := deadline - time.monotonic()) > 0:
            while len(running) < len(self.workers) and (pairing := choose([*running.values()])):
                running[self._start(pairing)] = pairing
            if not running:
                break
            for future in wait(running, None if math.isinf(left) else left, FIRST_COMPLETED).done:
                self._finish(running.pop(future), future)
        self.workers.interrupt()
        for pairing in running.values():
            self._note(pairing, "stopped, as time ran out")

    def _start(self, pairing: Pairing) -> Future[None]:
        attack, defence, seed = pairing
        scenario = self.subject.scenario(attack, defence, {**self.settings, "seed": seed})
        cell = Cell({"attack": attack.name, "defence": defence.name, "seed": seed}, scenario)
        folder = f"{CELLS}/{cell.folder_name}"
        shutil.rmtree(self.path / folder, ignore_errors=True)  # An earlier try was stopped.
        self._cells[pairing] = CellEntry(folder=folder, labels=cell.labels, labelled=LABELLED)
        self._note(pairing, None)
        app = self.subject.project and str(self.subject.project.folder)
        job = {"scenario": scenario.model_dump(mode="json"), "out": str(self.path / folder)}
        return self.workers.start(job | {"app": app}, _title(pairing))

    def _finish(self, pairing: Pairing, future: Future[None]) -> None:
        try:
            future.result()
            cell = self._cells[pairing]
            trial = Trial(pairing, Run.read(self.path / cell.folder, cell))
        except FbftlError as error:
            trial = Trial(pairing, None, brief(error, 1000), isinstance(error, InputError))
            self._note(pairing, trial.error)
        self.trials[pairing] = trial
        if pairing.attack != NO_ATTACK:
            news = f"harm {percent(trial.harm)}" if trial.harm else trial.doubt
            log.info("%s: %s", _title(pairing), "does not apply" if trial.refused else news)

    def _note(self, pairing: Pairing, error: str | None) -> None:
        self._cells[pairing] = self._cells[pairing].model_copy(update={"error": error})
        self.path.mkdir(exist_ok=True)
        write_index(self.path, list(self._cells.values()))


def _title(pairing: Pairing) -> str:
    return f"{pairing.attack.name} against {pairing.defence.name}, seed {pairing.seed}"
