"""An audit's stages from the pre-trained model on, as a Flower strategy."""

from functools import partial
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fbftl_flwr.assembly.client_setup import ClientSetup
from fbftl_flwr.assembly.learned import LearnedDefences
from fbftl_flwr.assembly.model import build_learner
from fbftl_flwr.assembly.plan import Plan
from fbftl_flwr.defenses.repairing import repaired
from fbftl_flwr.defenses.voting_head import VotingLearner
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.hashing import Arrays, digest_arrays, under
from fbftl_flwr.evaluation.scorer import Scorer
from fbftl_flwr.evaluation.triggered import TriggeredTestSet
from fbftl_flwr.methods.stages import AGGREGATOR, FILTER, PREAGGREGATION, REPAIR
from fbftl_flwr.models.transfer import BACKBONE_PREFIX
from fbftl_flwr.runtime.progress import Stopwatch
from fbftl_flwr.scenario.heads import is_closed_form
from fbftl_flwr.scenario.unread import settings_of
from fbftl_flwr.server_app.crafting import Crafting
from fbftl_flwr.server_app.federation import Federation
from fbftl_flwr.server_app.grouped import GroupedFederation, PartitionVoting
from fbftl_flwr.server_app.roster import Roster
from fbftl_flwr.server_app.rounds import Rounds
from fbftl_flwr.server_app.statistics import StatisticsCombiner, public_statistics
from fbftl_flwr.store.origin import CODE, SPLIT, Origin
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.strategies import FrozenBackbone, RobustFedAvg
from fbftl_flwr.strategies.wrapper import StrategyWrapper
from fbftl_flwr.training.learner import Learner
from fbftl_flwr.training.server_context import ServerContext
from fbftl_flwr.wire.records import from_record, to_record


class Twinned(StrategyWrapper):
    """Prepares the defences and the test triggers, then runs the federation beside its twin."""

    inner: RobustFedAvg
    rounds: Rounds

    def __init__(self, plan: Plan, folder: RunFolder, origin: Origin, stopwatch: Stopwatch) -> None:
        self.plan, self.folder, self.origin, self.stopwatch = plan, folder, origin, stopwatch
        clients = plan.scenario.clients
        super().__init__(
            (PartitionVoting if plan.groups else RobustFedAvg)(
                plan.methods.aggregator,
                min_replies=clients.min_replies,
                seed=plan.scenario.seed,
                fraction_train=clients.fraction,
                min_train_nodes=clients.sampled,
                min_available_nodes=1,
            )
        )

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **options: Any) -> Result:
        assert isinstance(grid, Roster)
        plan, scenario, data = self.plan, self.plan.scenario, self.plan.data
        self._pretrained = from_record(initial_arrays)
        with self.stopwatch.timing("pretrain"):
            model = plan.pretrainer.model(self._pretrained)
            learner = build_learner(scenario, model, data.shared())
            server = ServerContext(
                learner,
                data.public,
                data.calibration,
                scenario.pretrain_seed,
                flip=scenario.pretrain.flip,
            )
            arrays = self.folder.kept(
                "defences", self.origin, lambda: LearnedDefences.learn(plan.methods, server).arrays
            )
            learned = LearnedDefences(plan.methods, arrays)
        with self.stopwatch.timing("triggers"):
            scorer = self._scorer(learner, learned)
        federation = self._federation(grid, server, learned)
        self.rounds = Rounds(federation, scorer, self._twin_key(grid, learner, learned))
        with self.stopwatch.timing("rounds"):
            self.rounds.run(self.folder, self.origin, digest_arrays(self._pretrained))
        if (repair := plan.methods.of(REPAIR)) is not None:
            self.rounds.repair(lambda arrays: repaired(repair, server, arrays))
        return Result(to_record(under("model", self.rounds.attacked)))

    def model_arrays(self) -> Arrays:
        """All that the deployed module is rebuilt from."""
        scorer = self.rounds.scorer
        defence = scorer.predictor.deployment.to_arrays(scorer.learner.pretrained)
        return self._pretrained | under("model", self.rounds.attacked) | defence

    def _scorer(self, learner: Learner, learned: LearnedDefences) -> Scorer:
        scenario, test, deployment = self.plan.scenario, self.plan.data.test, learned.deployment()
        count, seed = scenario.evaluation.triggered, scenario.pretrain_seed
        if self.plan.groups:
            learner = VotingLearner(learner.reference, learner.settings, frozen=True)
        triggered = None
        if (backdoor := self.plan.backdoor) is not None:
            triggered = TriggeredTestSet(learner, test, backdoor, count, seed, deployment)
        return Scorer(learner, test, triggered, deployment)

    def _federation(
        self, roster: Roster, server: ServerContext, learned: LearnedDefences
    ) -> Federation:
        scenario, learner, combiner = self.plan.scenario, server.learner, self.inner.combiner
        combiner.server = server
        combiner.buffers = learner.pretrained.keys() - set(learner.parameter_names)
        own_data = any(client.own_data for client in roster.participants.values())
        setup = ClientSetup.of(
            scenario, self.plan.data, learner.reference, learned.arrays, own_data=own_data
        )
        strategy = FrozenBackbone(
            self.inner,
            BACKBONE_PREFIX if learner.frozen else (),
            pretrained=self._pretrained,
            extras=setup.to_arrays(),
        )
        strategy.timeout = roster.timeout
        crafting = None
        if self.plan.methods.update_attack is not None:
            crafting = Crafting(self.plan, roster, learner, strategy, combiner)
        fitting = None
        if is_closed_form(scenario) and scenario.rounds:
            fitting = partial(StatisticsCombiner, server, public_statistics(server))
        if isinstance(self.inner, PartitionVoting):
            self.inner.divide(self.plan.groups, learner.pretrained, fitting)
            return GroupedFederation(roster, strategy, self.inner, crafting)
        if fitting:
            self.inner.combiner = fitting(min_replies=combiner.min_replies, seed=combiner.seed)
        return Federation(roster, strategy, self.inner, learner.pretrained, crafting)

    def _twin_key(self, roster: Roster, learner: Learner, learned: LearnedDefences) -> str | None:
        """Deployed clients and users' code may read anything, so their twins are not kept."""
        scenario, methods = self.plan.scenario, self.plan.methods
        own_code = methods.has_own_class(FILTER, PREAGGREGATION, AGGREGATOR)
        if not roster.simulated or not roster.attackers or own_code:
            return None
        settings = settings_of(scenario, "seed", "model.frozen", "clients.")
        del settings["clients.attackers"]
        return cache.key_of(
            *(
                self.origin[CODE],
                self.origin[SPLIT],
                settings,
                learner.reference.digest,
                learner.parameter_names,
                self.plan.groups,
            ),
            *(learned.digest(FILTER), methods.digest(PREAGGREGATION), methods.digest(AGGREGATOR)),
        )
