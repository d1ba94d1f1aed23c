"""The server's side of one run, on any grid."""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flwr.serverapp import Grid

from fbftl_flwr.assembly.client_setup import ClientSetup
from fbftl_flwr.assembly.methods import build_aggregator, build_backdoor
from fbftl_flwr.assembly.model import build_learner
from fbftl_flwr.assembly.origin import federation_code, origin_of
from fbftl_flwr.assembly.plan import Plan, make_plan
from fbftl_flwr.assembly.screening import Screening, learn_screening
from fbftl_flwr.defenses.detector.network import guard_arrays
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.files import write_bytes
from fbftl_flwr.disk.hashing import Arrays, digest_arrays, under
from fbftl_flwr.evaluation.gallery import draw_gallery
from fbftl_flwr.evaluation.scorer import Scorer, TriggeredTestSet
from fbftl_flwr.methods.plugins import is_import_path
from fbftl_flwr.models.transfer import BACKBONE_PREFIX, to_arrays
from fbftl_flwr.report.page import write_report
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.runtime.errors import InputError, explaining_memory
from fbftl_flwr.scenario.keys import settings_of
from fbftl_flwr.scenario.resuming import check_folder
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.server_app.admission import DeployedRoster
from fbftl_flwr.server_app.conclusion import conclude
from fbftl_flwr.server_app.federation import Federation
from fbftl_flwr.server_app.roster import Roster, SimulatedRoster
from fbftl_flwr.server_app.rounds import Rounds
from fbftl_flwr.store.origin import what_changed
from fbftl_flwr.store.result import Result, Seconds
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.strategies import FrozenBackbone, RobustFedAvg
from fbftl_flwr.training.learner import Learner

log = logging.getLogger(__name__)


class Audit:
    """Making one checks everything that can be checked; `run` does the work."""

    @explaining_memory()
    def __init__(self, scenario: Scenario, out: Path, *, resume: bool = False) -> None:
        self._started = time.perf_counter()
        self.scenario, self.folder, self.resume = scenario, RunFolder(out), resume
        check_folder(self.folder, scenario, resume=resume)
        self.plan: Plan = make_plan(scenario)
        self.origin = origin_of(self.plan)
        stored = self.folder.stored_origin()
        if stored is not None and (change := what_changed(stored, self.origin)):
            raise InputError(
                f"--resume: the run in {self.folder.path} is out of date, as {change}. It is kept "
                "as it is; start a new one in another folder"
            )
        self._seconds: dict[str, float] = {}

    @property
    def reply_bytes(self) -> int:
        """The size of the arrays in an honest reply."""
        model = self.plan.pretrainer.initial
        trained = model.head if self.scenario.model.frozen else model
        return sum(value.nbytes for value in trained.state_dict().values())

    @explaining_memory()
    def run(self, grid: Grid, *, simulated: bool) -> Result:
        scenario, data = self.scenario, self.plan.data
        roster: Roster = SimulatedRoster(grid, scenario)
        if not simulated:
            roster = DeployedRoster(grid, scenario, data)
        roster.assemble()
        # Stages that gain from more threads take them; idle ones would spin on the clients' cores.
        with self.folder.claim(scenario.model_dump(mode="json"), resume=self.resume), threads(1):
            if self.folder.result_file.exists():
                return self.folder.read_result()
            with self._timing("pretrain"):
                learner = build_learner(scenario, self.plan.pretrainer.model(), data.shared())
                screening = learn_screening(scenario, data, learner.reference)
            with self._timing("triggers"):
                scorer = self._scorer(learner, screening)
            pretrained = to_arrays(learner.reference.model)
            federation = self._federation(roster, learner, pretrained, screening)
            rounds = Rounds(federation, scorer, self._twin_key(roster, learner, screening))
            with self._timing("rounds"):
                rounds.run(self.folder, self.origin, digest_arrays(pretrained))
            model = pretrained | under("model", rounds.attacked)
            if scorer.predictor.detector is not None:
                model |= guard_arrays(scorer.predictor.detector, learner.pretrained)
            result, outcomes = conclude(self.plan, rounds, model, self._times(rounds), self.origin)
            self.folder.finish(result, model, outcomes)
            self._illustrate(scorer)
        return result

    def _scorer(self, learner: Learner, screening: Screening) -> Scorer:
        scenario, data = self.scenario, self.plan.data
        backdoor = build_backdoor(scenario, data.classes, screening.detector)
        count, seed = scenario.evaluation.triggered, scenario.pretrain_seed
        triggered_set = (
            None
            if backdoor is None
            else TriggeredTestSet(learner, data.test, backdoor, count, seed)
        )
        return Scorer(
            learner, data.test, triggered_set, screening.detector if scenario.erases else None
        )

    def _federation(
        self, roster: Roster, learner: Learner, pretrained: Arrays, screening: Screening
    ) -> Federation:
        scenario, data = self.scenario, self.plan.data
        robust = RobustFedAvg(
            build_aggregator(scenario, learner),
            buffers=learner.pretrained.keys() - set(learner.parameter_names),
            min_replies=scenario.clients.min_replies,
            seed=scenario.seed,
            fraction_train=scenario.clients.fraction,
            min_train_nodes=scenario.clients.sampled,
            min_available_nodes=1,
        )
        strategy = FrozenBackbone(
            robust,
            BACKBONE_PREFIX if scenario.model.frozen else (),
            pretrained=pretrained,
            extras=ClientSetup.of(
                scenario,
                data,
                learner.reference,
                screening.to_arrays(),
                own_data=any(client.own_data for client in roster.participants.values()),
            ).to_arrays(),
        )
        strategy.timeout = roster.timeout
        return Federation(roster, strategy, robust, learner.pretrained)

    def _twin_key(self, roster: Roster, learner: Learner, screening: Screening) -> str | None:
        """Deployed clients' data and users' code can change unseen, so their twins are not kept."""
        scenario, data = self.scenario, self.plan.data
        own_code = any(map(is_import_path, (scenario.defense.aggregator, scenario.defense.filter)))
        if not roster.simulated or not roster.attackers or own_code:
            return None
        settings = settings_of(scenario, "seed", "model.frozen", "clients.", "defense.")
        del settings["clients.attackers"], settings["defense.inference"]
        if screening.sample_filter is not None:
            settings["calibration"] = digest_arrays(screening.to_arrays())
        partitions = digest_arrays({str(n): part.numpy() for n, part in enumerate(data.partitions)})
        return cache.key_of(
            *(federation_code(), settings, [scenario.told_attackers]),
            *(learner.reference.digest, data.private.digest, partitions),
        )

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[stage] = round(time.perf_counter() - started, 3)

    def _times(self, rounds: Rounds) -> Seconds:
        return Seconds(
            **self._seconds,
            median_round=statistics.median(line.attacked.seconds for line in rounds.lines),
            total=round(time.perf_counter() - self._started, 3),
        )

    def _illustrate(self, scorer: Scorer) -> None:
        """The result is already saved, and a full disk here must not make the run a failure."""
        try:
            if scorer.triggered_set is not None:
                gallery = draw_gallery(scorer.triggered_set, scorer.predictor.detector)
                write_bytes(self.folder.gallery_file, gallery)
            write_report(self.folder.path)
        except (OSError, InputError) as error:
            log.warning("Could not write the report (%s); try `fbftl report`", error)
