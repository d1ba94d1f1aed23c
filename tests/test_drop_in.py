"""What works with Flower's `FedAvg`, its wrappers and its workflows works with ours."""

from copy import deepcopy

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as flower
from support.messages import RULES, content, fit_result, play, play_legacy

from fbftl_flwr import InputError, RunError
from fbftl_flwr.aggregators import Clip, Flame, Krum, Mean, Median
from fbftl_flwr.clients import backbone_mod
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.strategies import FrozenBackbone, LegacyRobustFedAvg, Pretraining, RobustFedAvg
from fbftl_flwr.wire.records import from_record, to_record

MODEL = {"w": np.full(2, 10, "f4")}
# From 10, the updates 1, 2 and 30 are clipped to 1, 2 and 2.
REPLIES = [{"w": np.full(2, value, "f4")} for value in (11, 12, 40)]
CLIPPED = 10 + 5 / 3


def contents(replies=REPLIES):
    return [content(arrays, loss=1.0) for arrays in replies]


def results(replies=REPLIES):
    return [fit_result(arrays) for arrays in replies]


def test_options_work_by_position_and_after_construction():
    for strategy in (RobustFedAvg(0.5, 0.25, 3), RobustFedAvg(Mean(), 0.5, 0.25, 3)):
        assert (strategy.fraction_train, strategy.fraction_evaluate) == (0.5, 0.25)
    strategy.aggregator = Median()
    strategy.train_metrics_aggr_fn = lambda records, key: MetricRecord({"n": len(records)})
    result, metrics = play(strategy, MODEL, contents())
    assert (result["w"][0], dict(metrics)) == (12, {"n": 3})


def test_a_count_of_another_type_in_a_second_record_cannot_end_the_run():
    odd = RecordDict({"first": MetricRecord({"num-examples": [1]}), **content(REPLIES[0])})
    strategy = RobustFedAvg(train_metrics_aggr_fn=lambda records, key: MetricRecord({"n": 1}))
    assert dict(play(strategy, MODEL, [odd, *contents()])[1]) == {"n": 1}


class OwnMessages(RobustFedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        for node in range(3):
            yield Message(RecordDict({"arrays": arrays}), node, "train")


class FewerMessages(RobustFedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, arrays, config, grid)[:3]


class OwnAttributes(RobustFedAvg):
    def aggregate_train(self, server_round, replies):
        self.history, self._model = [], "a network"
        return super().aggregate_train(server_round, replies)


class Both(OwnAttributes, FewerMessages):
    pass


@pytest.mark.parametrize("kind", [OwnMessages, FewerMessages, Both])
def test_subclasses_choose_their_own_messages(kind):
    strategy = kind(Clip())
    result, _ = play(strategy, MODEL, contents() + [None] * 7)
    assert result["w"] == pytest.approx([CLIPPED] * 2)
    assert strategy.combiner.history[0].sampled == [0, 1, 2]


def test_a_legacy_subclass_chooses_its_own_instructions():
    class Own(LegacyRobustFedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            return [(client, FitIns(parameters, {})) for client in client_manager.all().values()]

    assert play_legacy(Own(Clip()), MODEL, results())[0]["w"] == pytest.approx([CLIPPED] * 2)


def test_a_round_that_a_subclass_skips_changes_nothing():
    class Skipping(RobustFedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            return []

    strategy = Skipping()
    strategy.configure_train(1, to_record(MODEL), ConfigRecord(), None)
    assert strategy.aggregate_train(1, []) == (None, None)


@pytest.mark.parametrize(
    "bases",
    [
        (RobustFedAvg, flower.FedAdam),
        (RobustFedAvg, flower.FedProx),
        (LegacyRobustFedAvg, legacy.FedAdam),
    ],
)
def test_a_base_whose_methods_would_never_run_is_refused(bases):
    with pytest.raises(InputError, match=f"with {bases[1].__name__}, whose .* would never run"):
        type("Mixed", bases, {})


@pytest.mark.parametrize(
    ("start", "sent"),
    [("f8", "f4"), ("f4", "f8"), ("f4", "f2"), ("f2", "f4"), ("i8", "f4"), ("f8", "i8")],
)
def test_types_may_differ_from_the_global_models(start, sent):
    model = MODEL | {"other": np.zeros(2, start)}
    replies = [MODEL | {"other": np.full(2, value, sent)} for value in (1, 2, 2, 2)]
    assert list(play(RobustFedAvg(), model, contents(replies))[0]["other"]) == [1.75] * 2
    assert (
        list(play_legacy(LegacyRobustFedAvg(), model, results(replies))[0]["other"]) == [1.75] * 2
    )


def test_one_reply_of_another_type_counts_but_does_not_change_the_models():
    result, _ = play(RobustFedAvg(), MODEL, contents([*REPLIES[:2], {"w": np.full(2, 13.0)}]))
    assert (list(result["w"]), result["w"].dtype) == ([12, 12], np.float32)


def test_a_counter_that_flower_made_a_float_gets_no_noise():
    replies = [arrays | {"counter": np.array(8)} for arrays in REPLIES]
    model = MODEL | {"counter": np.array(4.0)}
    result, _ = play_legacy(LegacyRobustFedAvg(Flame(noise=0.1)), model, results(replies))
    assert result["counter"] == 8


@pytest.mark.parametrize("start", [{}, {"w": np.zeros(1)}, {"other": np.zeros(2)}])
def test_the_first_model_may_come_from_the_clients(start):
    assert list(play(RobustFedAvg(Median()), start, contents())[0]["w"]) == [12, 12]
    with pytest.raises(RunError, match=r"Clip measures updates .* no array w of shape \(2,\)"):
        play(RobustFedAvg(Clip()), start, contents())


@pytest.mark.parametrize("name", [n for n in RULES if not getattr(RULES[n], "needs_start", True)])
def test_rules_that_claim_not_to_need_the_start_do_not(name):
    replies = [{"w": row} for row in np.random.default_rng(0).normal(10, 1, (9, 2))]
    known, unknown = (play(RobustFedAvg(RULES[name]), m, contents(replies))[0] for m in (MODEL, {}))
    np.testing.assert_allclose(unknown["w"], known["w"])


def test_one_of_two_clients_cannot_change_the_models_form():
    with pytest.raises(RunError, match="wrong shape"):
        play(RobustFedAvg(), MODEL, [content({"w": np.ones(5)}), None])


def test_clients_may_return_a_part_of_the_model():
    result, _ = play(RobustFedAvg(Clip()), MODEL | {"kept at home": np.ones(3)}, contents())
    assert {name: array[0] for name, array in result.items()} == {"w": pytest.approx(CLIPPED)}


FRAMES = '  File "/a/long/path/to/a/module.py", line 1, in run\n    call()\n' * 20
FROM_RAY = (
    f"<class 'ray.exceptions.RayTaskError(ClientAppException)'>:<'ray::run()\n{FRAMES}"
    "ValueError: no labels\n\nThe above exception was the direct cause of the following exception:"
    f"\n\nray::run()\n{FRAMES}flwr.clientapp.client_app.ClientAppException: \n"
    "Exception ClientAppException occurred. Message: no labels'>"
)


def test_a_clients_exception_is_shown_as_itself():
    strategy = RobustFedAvg()
    play(strategy, MODEL, [Error(2, FROM_RAY), *contents()])
    assert strategy.history[0].faults == {0: "ValueError: no labels"}
    for raised in (ValueError("no labels"), Exception(Error(2, FROM_RAY)), ValueError(FROM_RAY)):
        strategy = LegacyRobustFedAvg()
        play_legacy(strategy, MODEL, [raised, *results()])
        assert strategy.history[0].faults == {"00": "ValueError: no labels"}


def test_legacy_exceptions_are_not_pinned_on_the_wrong_client(caplog):
    strategy = LegacyRobustFedAvg()
    play_legacy(strategy, MODEL, [OSError("a"), ValueError("b"), *results()])
    assert strategy.history[0].failed == dict.fromkeys(["00", "01"], "OSError: a or ValueError: b")
    strategy.aggregate_evaluate(1, [], [OSError("no test set")])
    assert "OSError: no test set" in caplog.text


class AddsItsNumber(NumPyClient):
    def __init__(self, context):
        self.number = context.node_config["partition-id"]

    def fit(self, parameters, config):
        return [parameters[0] + self.number**2 / 10], 500, {}


class CopyingGrid(LocalGrid):
    """SecAgg+'s mod consumes the content that all of a stage's messages share."""

    def deliver(self, message):
        message.content = deepcopy(message.content)
        return super().deliver(message)


def under_secure_aggregation(rule, wrap=lambda strategy: strategy):
    app = ClientApp(lambda context: AddsItsNumber(context).to_client(), mods=[secaggplus_mod])
    start = ndarrays_to_parameters([np.zeros(2, "f4")])
    strategy = LegacyRobustFedAvg(
        rule, initial_parameters=start, fraction_evaluate=0.0, min_available_clients=5
    )
    strategy.min_fit_clients = 5
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(1), wrap(strategy))
    DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(5, 3))(CopyingGrid(app, 5), context)
    return context.state["parameters"].to_numpy_ndarrays()[0]


def test_secure_aggregation_works_with_the_mean_alone():
    assert under_secure_aggregation(Mean()) == pytest.approx([0.6] * 2, abs=1e-3)
    with pytest.raises(InputError, match="Median needs each client's own reply"):
        under_secure_aggregation(Median())
    with pytest.raises(InputError, match="Krum needs each client's own reply"):
        under_secure_aggregation(
            Krum(1), lambda s: legacy.DifferentialPrivacyServerSideFixedClipping(s, 0.0, 9.0, 5)
        )


def test_a_shared_sum_is_told_from_equal_replies():
    equal = results([REPLIES[0]] * 3)
    assert play_legacy(LegacyRobustFedAvg(Median()), MODEL, equal)[0]["w"][0] == 11
    for result in equal:
        result.parameters = equal[0].parameters
    with pytest.raises(InputError, match=r"use Mean\(\)"):
        play_legacy(LegacyRobustFedAvg(Median()), MODEL, equal)


def private(inner, noise=0.0):
    return flower.DifferentialPrivacyServerSideFixedClipping(inner, noise, 5.0, 2)


def adding_one():
    app = ClientApp(mods=[backbone_mod])

    @app.train()
    def train(message, context):
        arrays = from_record(message.content["arrays"])
        return Message(content({k: v + 1 for k, v in arrays.items()}), reply_to=message)

    return LocalGrid(app, 2)


WRAPPERS = {
    "none": lambda inner: inner,
    "clipping": private,
    "frozen": FrozenBackbone,
    "frozen around clipping": lambda inner: FrozenBackbone(private(inner)),
    "pretraining": lambda inner: Pretraining(inner, lambda arrays: arrays),
    "clipping twice": lambda inner: private(private(inner)),
    "noise around frozen": lambda inner: flower.DifferentialPrivacyClientSideFixedClipping(
        FrozenBackbone(inner), 0.0, 5.0, 2
    ),
}


@pytest.mark.filterwarnings("ignore:.*reads replies before they are checked")
@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_pretraining_runs_once_a_start_inside_any_wrapper(wrapper, rounds, empty_cache):
    seen = []

    def pretrain(arrays):
        seen.append({name: array[0] for name, array in from_record(arrays).items()})
        return to_record({k: v + 100 * len(seen) for k, v in from_record(arrays).items()})

    strategy = WRAPPERS[wrapper](Pretraining(RobustFedAvg(fraction_evaluate=0.0), pretrain))
    start = to_record({"backbone.w": np.zeros(1), "head.w": np.zeros(1)})
    for pretrained in (100, 200):
        result = from_record(strategy.start(adding_one(), start, num_rounds=rounds).arrays)
        assert result["head.w"] == pretrained + rounds
        assert result["backbone.w"] == pretrained + (0 if "frozen" in wrapper else rounds)
        assert not from_record(start)["head.w"]
    assert seen == [{"backbone.w": 0, "head.w": 0}] * 2


def test_noise_on_a_backbone_that_clients_will_never_get_is_refused(empty_cache):
    frozen = FrozenBackbone(RobustFedAvg(fraction_evaluate=0.0))
    strategy = flower.DifferentialPrivacyClientSideFixedClipping(frozen, 1.0, 5.0, 2)
    start = to_record({"backbone.w": np.zeros(1), "head.w": np.zeros(1)})
    with (
        pytest.warns(UserWarning, match=r"write Robust\(Differential"),
        pytest.raises(RunError, match="put FrozenBackbone outside"),
    ):
        strategy.start(adding_one(), start, num_rounds=2)
