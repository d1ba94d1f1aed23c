"""The server's side of one run, on any grid."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from fbftl_flwr.assembly.model import trains_head_only
from fbftl_flwr.assembly.origin import origin_of
from fbftl_flwr.assembly.plan import Plan, make_plan
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.files import write_bytes
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.evaluation.gallery import draw_gallery
from fbftl_flwr.evaluation.scorer import Scorer
from fbftl_flwr.images.modality import IMAGES
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.report.page import write_report
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.runtime.errors import InputError, explaining_memory
from fbftl_flwr.runtime.progress import Stopwatch
from fbftl_flwr.scenario.heads import is_closed_form
from fbftl_flwr.scenario.resuming import check_folder
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.scenario.unread import ignored_settings
from fbftl_flwr.server_app.admission import DeployedRoster
from fbftl_flwr.server_app.conclusion import conclude
from fbftl_flwr.server_app.roster import Roster, SimulatedRoster
from fbftl_flwr.server_app.twinned import Twinned
from fbftl_flwr.store.origin import what_changed
from fbftl_flwr.store.result import Result
from fbftl_flwr.store.run_folder import OnRound, RunFolder
from fbftl_flwr.strategies import Pretraining
from fbftl_flwr.training.closed_form import blank_statistics, last_layer
from fbftl_flwr.wire.records import to_record

log = logging.getLogger(__name__)


class Audit:
    """Making one checks everything that can be checked; `run` does the work."""

    @explaining_memory()
    def __init__(
        self,
        scenario: Scenario,
        out: Path,
        *,
        resume: bool = False,
        on_round: OnRound | None = None,
    ) -> None:
        self._stopwatch = Stopwatch()
        self.scenario, self.folder, self.resume = scenario, RunFolder(out, on_round), resume
        check_folder(self.folder, scenario, resume=resume)
        self.plan: Plan = make_plan(scenario)
        self.origin = origin_of(self.plan)
        stored = self.folder.stored_origin()
        if stored is not None and (change := what_changed(stored, self.origin)):
            raise InputError(
                f"--resume: the run in {self.folder.path} is out of date, as {change}. It is kept "
                "as it is; start a new one in another folder"
            )
        if ignored := ignored_settings(scenario):
            log.info("Nothing in this scenario reads %s", ", ".join(ignored))

    @property
    def reply_bytes(self) -> int:
        """The size of the arrays in an honest reply."""
        model = self.plan.pretrainer.initial
        if is_closed_form(self.scenario) and (found := last_layer(model)):
            return sum(array.nbytes for array in blank_statistics(found[1]).values())
        head_only = trains_head_only(self.scenario, model)
        state = model.head.state_dict(prefix="head.") if head_only else model.state_dict()
        return sum(value.nbytes for name, value in state.items() if name not in model.fixed)

    @explaining_memory()
    @cache.released_afterwards()
    def run(self, grid: Grid, *, simulated: bool) -> Result:
        scenario = self.scenario
        roster: Roster = SimulatedRoster(grid, scenario)
        if not simulated:
            roster = DeployedRoster(grid, scenario, self.plan.data)
        roster.assemble()
        # Stages that gain from more threads take them; idle ones would spin on the clients' cores.
        with self.folder.claim(scenario.model_dump(mode="json"), resume=self.resume), threads(1):
            if self.folder.result_file.exists():
                return self.folder.read_result()
            twinned = Twinned(self.plan, self.folder, self.origin, self._stopwatch)
            Pretraining(twinned, self._pretrain).start(roster, ArrayRecord())
            model = twinned.model_arrays()
            result, outcomes = conclude(
                self.plan, twinned.rounds, model, self._stopwatch, self.origin
            )
            self.folder.finish(result, model, outcomes)
            illustrate(self.folder, twinned.rounds.scorer)
        return result

    def _pretrain(self, _: ArrayRecord) -> ArrayRecord:
        with self._stopwatch.timing("pretrain"):
            pretrainer = self.plan.pretrainer
            initial = to_arrays(pretrainer.initial)
            changes = partial(_changed_from, initial, pretrainer.arrays)
            return to_record(initial | self.folder.kept("pretrained", self.origin, changes))


def _changed_from(initial: Arrays, train: Callable[[], Arrays]) -> Arrays:
    """A downloaded backbone stays as it is, and is too large to copy into every run's folder."""
    return {name: new for name, new in train().items() if not np.array_equal(new, initial[name])}


def illustrate(folder: RunFolder, scorer: Scorer) -> None:
    """The result is already saved, and a full disk here must not make the run a failure."""
    try:
        if scorer.triggered_set is not None and scorer.test.modality is IMAGES:
            gallery = draw_gallery(scorer.triggered_set, scorer.predictor.untrained)
            write_bytes(folder.gallery_file, gallery)
        write_report(folder.path)
    except (OSError, InputError) as error:
        log.warning("Could not write the report (%s); try `fbftl report`", error)
