"""`Robust` around Flower's strategies and users' own, on both APIs."""

import gc
import inspect
import re
import threading
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import EvaluateRes, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as legacy
from flwr.server.strategy.aggregate import aggregate
from flwr.serverapp import strategy as flower
from support.messages import OK, RULES, content, fit_result, play, play_legacy
from support.processes import ROOT
from test_drop_in import adding_one, under_secure_aggregation

from fbftl_flwr import InputError
from fbftl_flwr.aggregators import FoolsGold, Krum, Mean, Median
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.strategies import (
    FrozenBackbone,
    LegacyRobustFedAvg,
    Pretraining,
    Robust,
    RobustFedAvg,
)
from fbftl_flwr.wire.records import from_record, to_record

APIS = pytest.mark.parametrize("api", [flower, legacy], ids=["messages", "legacy"])
MODEL = {"a": np.ones(3, "f4"), "b": np.ones((2, 2), "f4")}
RNG = np.random.default_rng(0)
HONEST = [
    {name: RNG.normal(2, 0.3, array.shape).astype("f4") for name, array in MODEL.items()}
    for _ in range(7)
]
MEDIAN = {name: np.median([arrays[name] for arrays in HONEST], axis=0) for name in MODEL}
MISSHAPEN = MODEL | {"a": np.ones(5, "f4")}


@pytest.fixture(autouse=True)
def without_collecting(monkeypatch):
    """Some of Flower's strategies collect garbage for every array, which takes seconds."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


def one_round(strategy, replies, model=MODEL, counts=None, metrics=None):
    counts = counts or [10 + node for node in range(len(replies))]
    metrics = metrics or [{"train_loss": 1 + n / 7, "norm_bit": n % 2} for n in range(len(replies))]
    old = isinstance(strategy, legacy.Strategy)
    wrap, run = (fit_result, play_legacy) if old else (content, play)
    bodies = [wrap(*reply, **each) for *reply, each in zip(replies, counts, metrics, strict=True)]
    return run(strategy, model, bodies)


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-6)


def build(cls):
    offered = {
        "initial_parameters": ndarrays_to_parameters(list(MODEL.values())),
        "evaluate_fn": lambda *_: (1.0, {}),
        "client_learning_rate": 0.1,
        "proximal_mu": 0.1,
        "server_momentum": 0.9,
        "server_learning_rate": 0.5,
        "to_keep": 0,
    }
    wanted = set(inspect.signature(cls).parameters)
    wanted |= {"to_keep"} if cls is legacy.Bulyan else set()
    return cls(**{name: value for name, value in offered.items() if name in wanted})


SHIPPED = [
    cls
    for api in (flower, legacy)
    for name in api.__all__
    if issubclass(cls := getattr(api, name), api.Strategy)
    and not name.startswith(("Strategy", "Differential", "DP"))
]
OWN_RULE = {"Bulyan", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "QFedAvg"}


@pytest.mark.parametrize("cls", SHIPPED, ids=lambda cls: f"{cls.__module__}.{cls.__name__}")
def test_every_shipped_strategy_is_right_or_refused(cls):
    name = cls.__name__
    if "Xgb" in name or "Android" in name:
        with pytest.raises(InputError, match=f"cannot check {name}"):
            Robust(build(cls))
        return
    alone, checked = build(cls), Robust(build(cls), Mean())
    model = MODEL
    for _ in range(3):
        expected, _ = one_round(alone, HONEST, model)
        assert_close(one_round(checked, [*HONEST, MISSHAPEN], model)[0], expected)
        model = expected
    if name in OWN_RULE:
        with pytest.raises(InputError, match=f"{name} has a rule of its own"):
            Robust(build(cls), Median())
        return
    alone, hardened = build(cls), Robust(build(cls), Median())
    model = MODEL
    for _ in range(3):
        expected, _ = one_round(alone, [MEDIAN] * 7, model)
        assert_close(one_round(hardened, [*HONEST, MISSHAPEN], model)[0], expected)
        model = expected


@APIS
@pytest.mark.parametrize("rule", [name for name in RULES if name != "mean"])
def test_around_fedavg_it_is_the_drop_in(api, rule):
    model = MODEL | {"counter": np.array(3)}
    replies = [arrays | {"counter": np.array(5)} for arrays in [*HONEST, MISSHAPEN]]
    counts = [10**9, *range(10, 17)]
    metrics = [{"loss": np.nan, "odd": 1}, {}, *({"loss": float(n)} for n in range(6))]
    drop_in = (RobustFedAvg if api is flower else LegacyRobustFedAvg)(RULES[rule], seed=1)
    wrapped = Robust(api.FedAvg(), RULES[rule], seed=1)
    ours, theirs = (one_round(s, replies, model, counts, metrics) for s in (wrapped, drop_in))
    if api is legacy:  # Flower's own mean turns integers into zeros.
        del ours[0]["counter"], theirs[0]["counter"]
    assert_close(ours[0], theirs[0])
    assert dict(ours[1]).keys() == dict(theirs[1]).keys()
    assert wrapped.history == drop_in.history


class Selective(flower.FedAvg):
    """Reads each client's loss, and drops node 0."""

    def aggregate_train(self, server_round, replies):
        self.losses = [reply.content["metrics"]["train_loss"] for reply in replies]
        kept = [reply for reply in replies if reply.metadata.src_node_id]
        return super().aggregate_train(server_round, replies=kept)


def test_a_subclass_selects_among_checked_replies_and_finds_every_metric():
    strategy = Robust(Selective())
    metrics = [{"train_loss": [1.0]}, {}, *({"train_loss": float(n)} for n in range(6))]
    result, _ = one_round(strategy, [MODEL, *HONEST], counts=[1] * 8, metrics=metrics)
    assert_close(result, {name: np.mean([each[name] for each in HONEST], 0) for name in MODEL})
    assert strategy.losses == [3, 3, 0, 1, 2, 3, 4, 5]


class OwnWeights(legacy.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        pairs = [
            (parameters_to_ndarrays(r.parameters), r.metrics["train_loss"]) for _, r in results
        ]
        return ndarrays_to_parameters(aggregate(pairs)), {}


class KeepsTheFirst(flower.Strategy):
    configure_evaluate = aggregate_evaluate = summary = None

    def configure_train(self, *arguments):
        return flower.FedAvg().configure_train(*arguments)

    def aggregate_train(self, server_round, replies):
        return min(replies, key=lambda each: each.metadata.src_node_id).content["arrays"], None


@pytest.mark.parametrize("cls", [OwnWeights, KeepsTheFirst])
def test_the_users_own_aggregation_is_kept_under_the_mean_and_hardened_by_a_rule(cls):
    assert_close(one_round(Robust(cls()), [*HONEST, MISSHAPEN])[0], one_round(cls(), HONEST)[0])
    assert_close(one_round(Robust(cls(), Median()), [*HONEST, MISSHAPEN])[0], MEDIAN)


def test_a_copy_made_during_a_round_can_be_probed_without_a_trace(empty_cache):
    def train(probing):
        inner = flower.FedAdam(fraction_evaluate=0.0)
        strategy, grid, probed = Robust(FrozenBackbone(inner), Median()), adding_one(), []
        send, grid.lock = grid.send_and_receive, threading.Lock()

        def send_and_probe(messages, **options):
            replies = list(send(messages, **options))
            if probing and replies and all("arrays" in reply.content for reply in replies):
                copy = deepcopy(strategy)
                probed.append(from_record(copy.aggregate_train(len(copy.history) + 1, replies)[0]))
                assert len(copy.history) == len(strategy.history) + 1
            return replies

        grid.send_and_receive = send_and_probe
        start = to_record({"backbone.w": np.zeros(1), "head.w": np.zeros(1)})
        return from_record(strategy.start(grid, start, num_rounds=3).arrays), probed

    (plain, _), (result, probed) = train(False), train(True)
    assert plain == result == probed[-1]
    assert result["head.w"] > 0


def test_a_legacy_copy_shares_its_clients_and_nothing_else():
    strategy = Robust(build(legacy.FedAdam), FoolsGold())
    one_round(strategy, HONEST)
    for client, _ in strategy._round_sent:
        client.lock = threading.Lock()
    copy = deepcopy(strategy)
    probed, _ = one_round(copy, HONEST)
    assert len(strategy.history) == 1
    np.testing.assert_equal(one_round(strategy, HONEST)[0], probed)


def test_the_strategys_own_start_runs_behind_the_checks(empty_cache):
    class Saving(flower.FedAvg):
        def start(self, *args, **options):
            self.saved = super().start(*args, **options)
            return self.saved

    strategy = Robust(Saving(fraction_evaluate=0.0), Median())
    assert strategy.start(adding_one(), to_record(MODEL), num_rounds=2) is strategy.saved
    assert len(strategy.history) == 2
    assert "aggregate_train" not in vars(strategy.inner)


@APIS
def test_a_reply_of_another_type_or_order_does_no_harm(api):
    replies = [{name: np.full_like(array, 2, "i1") for name, array in MODEL.items()}, *HONEST]
    expected, _ = one_round(build(api.FedAvgM), [{k: v + 1 for k, v in MODEL.items()}, *HONEST])
    if api is flower:
        replies[0] = dict(reversed(replies[0].items()))
    assert_close(one_round(Robust(build(api.FedAvgM)), replies)[0], expected)


def test_odd_records_do_not_reach_the_strategy():
    arrays = {k: Array("x", (9,), "other", v.data) for k, v in to_record(HONEST[0]).items()}
    records = {"m": MetricRecord({"num-examples": 10}), "n": MetricRecord({"x": [1]})}
    odd = RecordDict({"metrics": ArrayRecord(arrays), **records})
    bodies = [odd, Error(2, "failed"), *(content(each, loss=1.0) for each in HONEST[1:])]
    expected, _ = play(flower.FedAdam(), MODEL, [content(each) for each in HONEST])
    result, metrics = play(Robust(flower.FedAdam()), MODEL, bodies)
    assert_close(result, expected)
    assert metrics["loss"] == pytest.approx(1)


@pytest.mark.parametrize("lie", [{}, {"train_loss": -1.0}, {"train_loss": np.nan}])
def test_qfedavg_never_weighs_by_an_unusable_loss(lie):
    strategy = Robust(build(flower.QFedAvg))
    one_round(strategy, HONEST, metrics=[lie] + [{"train_loss": 1.0}] * 6)
    assert strategy.history[0].faults == {0: "no usable train_loss"}


def test_bad_evaluations_do_not_reach_the_strategy():
    strategy = Robust(flower.FedAdam(), Median())
    reports = [{"num-examples": 10, "loss": 1.0}] * 3 + [{"num-examples": 10**9, "loss": 1e9}]
    reports += [{"num-examples": -30}, {"loss": 1.0}, {"num-examples": 1, "loss": [1.0], "x": 1}]
    sent = strategy.configure_evaluate(1, to_record(MODEL), ConfigRecord(), LocalGrid(None, 7))
    replies = [
        Message(RecordDict({"metrics": MetricRecord(report)}), reply_to=message)
        for report, message in zip(reports, sent, strict=True)
    ]
    assert dict(strategy.aggregate_evaluate(1, replies)) == {"loss": 1.0}
    assert strategy.aggregate_evaluate(1, replies[4:6]) is None
    assert strategy.aggregate_evaluate(1, []) is None


def test_bad_legacy_evaluations_do_not_reach_the_strategy():
    def accuracy(reports):
        return {"accuracy": sum(metrics["accuracy"] for _, metrics in reports)}

    strategy = Robust(legacy.FedAvg(evaluate_metrics_aggregation_fn=accuracy), Median())
    reports = [(1.0, 10, {"accuracy": 1})] * 3 + [(1e9, 10**9, {}), (np.nan, 1, {}), (1.0, -30, {})]
    results = [(SimpleNamespace(cid="0"), EvaluateRes(OK, *report)) for report in reports]
    assert strategy.aggregate_evaluate(1, results, []) == (1.0, {"accuracy": 4})
    assert strategy.aggregate_evaluate(1, results[2:4] * 2 + results[3:4], [])[1] == {}
    assert strategy.inner.evaluate_metrics_aggregation_fn is accuracy


def private(api, kind, inner, noise=0.0, clients=7):
    cls = getattr(api, f"DifferentialPrivacy{kind}Clipping")
    norm = {"clipping_norm": 2.0}
    if "Adaptive" in kind:
        norm = {"initial_clipping_norm": 2.0, "clipped_count_stddev": 1.0}
    return cls(inner, noise, num_sampled_clients=clients, **norm)


KINDS = pytest.mark.parametrize(
    "kind", ["ServerSideFixed", "ServerSideAdaptive", "ClientSideFixed", "ClientSideAdaptive"]
)


@APIS
@KINDS
def test_a_bad_reply_is_dropped_before_clipping_and_the_noise_fits_the_rest(api, kind):
    np.random.seed(0)
    expected, _ = one_round(private(api, kind, api.FedAvg(), 0.5), HONEST)
    np.random.seed(0)
    strategy = Robust(private(api, kind, api.FedAvg(), 0.5, clients=8))
    assert_close(one_round(strategy, [*HONEST, MISSHAPEN])[0], expected)
    assert strategy.num_sampled_clients == 8
    one_round(strategy, [*HONEST, MODEL], metrics=[{"norm_bit": 1}] * 7 + [{}])


@APIS
@KINDS
def test_noise_for_a_mean_needs_consent_under_another_rule(api, kind):
    with pytest.raises(InputError, match="guarantee fails under Median"):
        Robust(private(api, kind, api.FedAvg(), 0.5), Median())
    drop_in = RobustFedAvg if api is flower else LegacyRobustFedAvg
    with pytest.raises(InputError, match="guarantee fails under Median"):
        one_round(private(api, kind, drop_in(Median()), 0.5), HONEST)
    with pytest.raises(InputError, match="around Robust reads replies before they are checked"):
        one_round(private(api, kind, Robust(api.FedAvg())), HONEST)
    with pytest.raises(InputError, match="guarantee fails under FedMedian"):
        Robust(private(api, kind, api.FedMedian(), 0.5))
    noisy = private(api, kind, api.FedAvg(), 0.5)
    one_round(Robust(noisy, Median(), accept_unproven_privacy=True), [*HONEST, MISSHAPEN])


@APIS
def test_the_rules_result_is_clipped(api):
    replies = [{"w": np.array(values, "f4")} for values in ([30, 0], [0, 40], [90, 90])]
    strategy = Robust(private(api, "ServerSideFixed", api.FedAvg(), clients=3), Median())
    assert one_round(strategy, replies, {"w": np.zeros(2, "f4")})[0]["w"] == pytest.approx(
        [1.2, 1.6]
    )


def test_a_step_of_zero_skips_the_round_that_flower_cannot_clip():
    strategy = Robust(private(flower, "ServerSideFixed", flower.FedAvg(), clients=2), Median())
    model = to_record({"w": np.zeros(1)})
    sent = strategy.configure_train(1, model, ConfigRecord(), LocalGrid(None, 2))
    replies = [
        Message(content({"w": np.array([value])}), reply_to=message)
        for value, message in zip((-1.0, 1.0), sent, strict=True)
    ]
    assert strategy.aggregate_train(1, replies) == (None, None)
    assert "skipped" in strategy.history[0].note


@APIS
def test_a_failing_client_cannot_stall_a_private_federation(api):
    wrap, run = (content, play) if api is flower else (fit_result, play_legacy)
    failure = Error(2, "failed") if api is flower else RuntimeError("failed")
    results = []
    for failures in ([], [failure]):
        np.random.seed(0)
        wrapper = private(api, "ServerSideFixed", api.FedAvg(), 0.5, 7 + len(failures))
        results.append(run(Robust(wrapper), MODEL, [*map(wrap, HONEST), *failures])[0])
    assert_close(*results)


@pytest.mark.skipif(
    "accountant"
    not in inspect.signature(flower.DifferentialPrivacyServerSideFixedClipping).parameters,
    reason="this Flower has no privacy accountants",
)
def test_an_accountant_survives_an_odd_count_and_is_refused_under_another_rule():
    wrapper, events = private(flower, "ServerSideFixed", flower.FedAvg(), 0.5), []
    wrapper.accountant = SimpleNamespace(
        config=SimpleNamespace(population_size=7, max_epsilon=None),
        compose=events.append,
        get_privacy_spent=lambda: SimpleNamespace(epsilon=1, delta=0, num_releases=1),
    )
    one_round(Robust(wrapper), HONEST, counts=[10] * 6 + [11])
    assert [event.sample_size for event in events] == [7]
    with pytest.raises(InputError, match="remove the accountant"):
        Robust(wrapper, Median(), accept_unproven_privacy=True)


def test_secure_aggregation_works_with_the_mean_alone():
    def around(rule):
        def wrap(drop_in):
            start = drop_in.initial_parameters
            options = {"fraction_evaluate": 0.0, "min_fit_clients": 5, "min_available_clients": 5}
            inner = legacy.FedAvgM(initial_parameters=start, server_learning_rate=2.0, **options)
            return Robust(inner, rule)

        return under_secure_aggregation(Mean(), wrap)

    assert around(Mean()) == pytest.approx([1.2] * 2, abs=1e-2)
    with pytest.raises(InputError, match="Median needs each client's own reply"):
        around(Median())


@pytest.mark.parametrize("order", ["RPF", "RFP", "PRF", "FRP", "PFR", "FPR"])
def test_pretraining_and_a_frozen_backbone_work_in_any_order(order, empty_cache):
    def pretrain(arrays):
        return to_record({name: array + 100 for name, array in from_record(arrays).items()})

    strategy = flower.FedAvgM(fraction_evaluate=0.0, server_learning_rate=2.0)
    for letter in reversed(order):
        if letter == "R":
            strategy = robust = Robust(strategy, Median())
        else:
            strategy = (
                Pretraining(strategy, pretrain) if letter == "P" else FrozenBackbone(strategy)
            )
    start = to_record({"backbone.w": np.zeros(1), "head.w": np.zeros(1)})
    result = from_record(strategy.start(adding_one(), start, num_rounds=2).arrays)
    assert (result["backbone.w"], result["head.w"]) == (100, 104)
    assert [record.faults for record in robust.history] == [{}, {}]


def test_mistakes_are_refused_before_training():
    with pytest.raises(InputError, match="takes a Flower strategy"):
        Robust(flower.FedAdam, Median())
    with pytest.raises(InputError, match="RobustFedAvg already checks"):
        Robust(RobustFedAvg(), Median())
    with pytest.raises(InputError, match="needs 5 replies a round, but FedAvg samples only 3"):
        one_round(Robust(flower.FedAvg(), Krum(1)), HONEST[:3])
    with pytest.raises(InputError, match=r"write Robust\(FedAdam\(...\), rule\)"):
        type("Mixed", (RobustFedAvg, flower.FedAdam), {})


def test_the_manuals_page_prints_what_it_shows(capsys):
    page, names = (ROOT / "docs/strategies.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(code, names)
    printed = capsys.readouterr().out
    assert printed == "".join(re.findall(r"```text\n(.*?)```", page, re.S))
