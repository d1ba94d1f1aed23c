"""An audit of the user's app: inspect it, run it without and with attackers, and score both."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from flwr.server import Server

from fbftl_flwr.app_audit.doubts import doubts, require_arrival
from fbftl_flwr.app_audit.nodes import AppGrid, Nodes
from fbftl_flwr.app_audit.poisoning import Attacker
from fbftl_flwr.app_audit.project import Project
from fbftl_flwr.app_audit.randomness import seeded
from fbftl_flwr.app_audit.recording import MakeCluster, Recording
from fbftl_flwr.app_audit.replay import Replay, ReplayedRounds
from fbftl_flwr.app_audit.subject import Subject
from fbftl_flwr.app_audit.workspace import Workspace
from fbftl_flwr.assembly.data import FederationData
from fbftl_flwr.assembly.plan import Plan
from fbftl_flwr.assembly.pretraining import Pretrainer
from fbftl_flwr.disk.code_digest import code_digest
from fbftl_flwr.disk.files import write_json
from fbftl_flwr.disk.hashing import digest_arrays
from fbftl_flwr.evaluation.scorer import Scorer
from fbftl_flwr.evaluation.triggered import TriggeredTestSet
from fbftl_flwr.methods.description import needs_of
from fbftl_flwr.methods.stages import CHOSEN
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.runtime.errors import InputError, RunError, explaining_memory
from fbftl_flwr.runtime.progress import Stopwatch
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.scenario.unread import ignored_settings
from fbftl_flwr.server_app.audit import illustrate
from fbftl_flwr.server_app.conclusion import conclude
from fbftl_flwr.server_app.roster import SimulatedRoster
from fbftl_flwr.store.origin import CODE, DATA, Origin
from fbftl_flwr.store.result import AppScores, Result
from fbftl_flwr.store.run_folder import RunFolder, exclusive

log = logging.getLogger(__name__)

# An initial model counts as trained if it has this share of the final accuracy.
TRAINED_SHARE = 0.75


@contextmanager
def in_this_process(workspace: Workspace, attacker: Attacker | None) -> Iterator[Nodes]:
    """The old API asks each client from its own thread. With one thread, the node that happens to
    fill the app's global caches is the same in both runs."""
    one_thread = property(lambda server: 1, lambda server, value: None)
    with patch.object(Server, "max_workers", one_thread, create=True):
        yield Nodes(workspace, attacker)


class AppAudit:
    def __init__(self, project: Project, scenario: Scenario, folder: RunFolder) -> None:
        self.project, self.scenario, self.folder = project, scenario, folder
        self._stopwatch, self._notes = Stopwatch(), list[str]()

    @explaining_memory()
    def run(self, make_cluster: MakeCluster = in_this_process) -> Result:
        with (
            exclusive(self.folder.path),
            tempfile.TemporaryDirectory(prefix="fbftl-app", ignore_cleanup_errors=True) as scratch,
            seeded(self.scenario.seed),
        ):
            self.folder.require_usable(resume=False)
            workspace = Workspace(self.project, Path(scratch).resolve(), self.scenario)
            kept_log = self.folder.path / workspace.log_file.name
            try:
                result = self._measure(workspace, make_cluster)
            except RunError as error:
                shutil.copyfile(workspace.log_file, kept_log)
                raise RunError(f"{error}\nThe app's output is in {kept_log}") from error
            shutil.copyfile(workspace.log_file, kept_log)
        return result

    def _measure(self, workspace: Workspace, make_cluster: MakeCluster) -> Result:
        with self._stopwatch.timing("pretrain"):
            subject = Subject.inspect(workspace)
        app, origin = subject.scenario.app, _origin(subject, workspace)
        log.info("Auditing with app.model=%s and app.test=%s", app.model, app.test)
        with self._stopwatch.timing("rounds"):
            twin = attacked = Recording(subject, workspace).run(make_cluster)
        if subject.scenario.attackers and subject.scenario.attack.start > len(twin.rounds):
            raise InputError(f"attack.start: it is after the app's last round, {len(twin.rounds)}")
        with self._stopwatch.timing("triggers"):
            scorer, attacker = self._prepare(subject, twin)
        if subject.scenario.attackers:
            with self._stopwatch.timing("rounds"):
                attacked = Recording(subject, workspace, twin, attacker).run(make_cluster)
            require_arrival(twin, attacked)
        with threads(1):
            return self._conclude(subject, scorer, twin, attacked, origin)

    def _prepare(self, subject: Subject, twin: Recording) -> tuple[Scorer, Attacker | None]:
        """Triggers that are made for a model need a trained one. If the app starts from none, the
        twin's final model stands for one that the attacker saw in an earlier run."""
        scenario, test, backdoor = subject.scenario, subject.test, subject.backdoor
        learner = subject.model.learner(twin.initial, subject.shared)
        scorer = Scorer(learner, test, None)
        if subject.methods.attack is None:
            return scorer, None
        first, state = scorer.measure(learner.pretrained), twin.initial
        last = scorer.measure(subject.model.arrays(twin.rounds[-1].state))
        if first.accuracy.rate < last.accuracy.rate * TRAINED_SHARE:
            state = twin.rounds[-1].state
            if "pretrained" in needs_of(subject.methods.attack):
                self._notes.append(
                    "The app does not start from a trained model, so the attackers made their "
                    "triggers on the final model of the run with no attackers."
                )
        if backdoor is not None:
            count, seed = scenario.evaluation.triggered, scenario.pretrain_seed
            known = subject.model.learner(state, subject.shared)
            scorer = Scorer(learner, test, TriggeredTestSet(known, test, backdoor, count, seed))
        layout = subject.images.layout
        return scorer, Attacker(
            scenario, subject.classes, layout, subject.model, state, subject.shared
        )

    def _conclude(
        self, subject: Subject, scorer: Scorer, twin: Recording, attacked: Recording, origin: Origin
    ) -> Result:
        played = max(len(twin.rounds), len(attacked.rounds))
        scenario = subject.scenario.model_copy(update={"rounds": played})
        roster = SimulatedRoster(AppGrid(scenario.clients.count, twin.deliver), scenario)
        roster.assemble()
        roster.warnings += doubts(subject, twin, attacked)
        rounds = ReplayedRounds(Replay(roster, subject.model, twin, attacked), scorer, None)
        settings, state = scenario.model_dump(mode="json"), attacked.rounds[-1].state
        with self.folder.writing():
            write_json(self.folder.scenario_file, settings)
        rounds.run(self.folder, origin, digest_arrays(twin.initial))
        result, outcomes = conclude(
            _plan(subject, scenario, scorer), rounds, state, self._stopwatch, origin
        )
        seen = [observed for each in attacked.rounds for observed in each.observed.values()]
        app = AppScores(
            name=self.project.name,
            strategy=twin.strategy_name,
            attackers_trained_on=sum(observed.trained for observed in seen),
            poisoned_trained_on=sum(observed.poisoned for observed in seen),
            notes=[*_findings(subject, attacked), *self._notes],
        )
        changes = {"scenario": settings, "ignored_settings": ignored_settings(scenario)}
        result = result.model_copy(update=changes | {"head": None, "app": app})
        self.folder.finish(result, state, outcomes)
        illustrate(self.folder, scorer)
        return result


def _plan(subject: Subject, scenario: Scenario, scorer: Scorer) -> Plan:
    """The app as one of our scenarios: we pre-train nothing, and hold none of the clients' data."""
    ours = {
        "pretrain": scenario.pretrain.model_copy(update={"epochs": 0}),
        "model": scenario.model.model_copy(update={"frozen": False}),
    }
    test, none = subject.test, subject.test[:0]
    data = FederationData(
        *(str(scenario.app.test), test.digest, subject.classes, subject.public, none, none, test),
        partitions=[],
        test_hashes=np.array([], np.uint64),
    )
    pretrainer = Pretrainer(subject.methods, data, scorer.learner.reference.model)
    return Plan(
        scenario.model_copy(update=ours), subject.methods, data, subject.backdoor, pretrainer
    )


def _origin(subject: Subject, workspace: Workspace) -> Origin:
    return {
        CODE: code_digest(__name__, without=("report", "evaluation.gallery")),
        DATA: subject.images.samples.store.digest,
        "app": workspace.code_digest(),
    } | {stage.key: subject.methods.code_digest(stage) for stage in CHOSEN}


def _findings(subject: Subject, run: Recording) -> Iterator[str]:
    yield from subject.images.encoding.notes()
    if len(subject.public) and not subject.scenario.data.public:
        count, inputs = len(subject.public), subject.public.modality.name
        yield f"{count:,} {inputs} of app.test were public data, and not scored."
    if unsent := len(run.names.unsent):
        rest = "as app.model made them"
        if run.local_part_of is not None:
            rest = f"those of an honest client, {run.local_part_of}"
        total = len(run.names.shapes)
        yield f"It sends {total - unsent} of the network's {total} arrays; the others are {rest}."
