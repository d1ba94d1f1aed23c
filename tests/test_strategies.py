import io
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import (
    Code,
    EvaluateRes,
    FitRes,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server import SimpleClientManager
from flwr.serverapp.strategy import FedAvg
from support.messages import RULES, content, play

from fbftl_flwr import InputError, RunError
from fbftl_flwr.aggregators import Combined, Flame, Krum, Mean, Median
from fbftl_flwr.clients import backbone, backbone_mod
from fbftl_flwr.disk import cache
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.strategies import FrozenBackbone, LegacyRobustFedAvg, Pretraining, RobustFedAvg
from fbftl_flwr.wire import protocol
from fbftl_flwr.wire.bundles import BundleCache
from fbftl_flwr.wire.records import from_record, to_record

MODEL = {"w": np.zeros((4, 3), np.float32), "b": np.zeros(4, np.float32)}
every_rule = pytest.mark.parametrize("name", RULES)


def near_one(node):
    rng = np.random.default_rng(node)
    return {name: rng.normal(1, 0.5, a.shape).astype(a.dtype) for name, a in MODEL.items()}


def with_w(values):
    return content(near_one(0) | {"w": values})


def claiming_a_terabyte():
    header, reply = io.BytesIO(), content(near_one(0))
    about = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, about)
    reply["arrays"]["w"] = Array("float32", (4, 3), "numpy.ndarray", header.getvalue())
    return reply


BAD_REPLIES = {
    "nan": (with_w(np.full((4, 3), np.nan, "f4")), "non-finite values"),
    "inf": (with_w(np.full((4, 3), np.inf, "f4")), "non-finite values"),
    "1e30": (with_w(np.full((4, 3), 1e30, "f4")), "squared norm"),
    "shape": (with_w(np.ones((3, 4), "f4")), "wrong shape"),
    "broadcast": (with_w(np.ones((1, 3), "f4")), "wrong shape"),
    "text": (with_w(np.full((4, 3), "a")), "unreadable"),
    "header": (claiming_a_terabyte(), "unreadable"),
    "missing key": (content({"w": MODEL["w"]}), "missing b"),
    "extra key": (content(MODEL | {"c": MODEL["b"]}), "unexpected c"),
    "no arrays": (RecordDict({"metrics": MetricRecord({"num-examples": 5})}), "no arrays"),
    "no count": (content(MODEL, None), "no example count"),
    "list count": (content(MODEL, [1]), "not a number"),
    **{f"n={n}": (content(MODEL, n), "negative") for n in (-10, -99, -100)},
    **{f"n={n}": (content(MODEL, n), "non-finite example") for n in (np.nan, np.inf)},
    "error": (Error(2, "it raised"), "it raised"),
}


def robust(rule, **options):
    return RobustFedAvg(rule, seed=0, fraction_evaluate=0.0, **options)


def federation(odd=None, position=0):
    contents = [content(near_one(node)) for node in range(11)]
    contents[position] = odd
    return contents


def assert_same(first, second):
    assert list(first) == list(second)
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])


@every_rule
@pytest.mark.parametrize("position", [0, 5])
def test_each_bad_reply_is_dropped_alone(name, position):
    expected, _ = play(robust(RULES[name]), MODEL, federation(None, position))
    assert expected["w"].any()
    for bad, reason in BAD_REPLIES.values():
        strategy = robust(RULES[name])
        assert_same(play(strategy, MODEL, federation(bad, position))[0], expected)
        assert list(strategy.history[0].faults) == [position]
        assert reason in strategy.history[0].faults[position]


@every_rule
def test_a_count_of_zero_abstains_and_all_zero_fails_cleanly(name):
    strategy = robust(RULES[name])
    result, _ = play(strategy, MODEL, federation(content(near_one(0), 0)))
    assert_same(result, play(robust(RULES[name]), MODEL, federation())[0])
    assert (strategy.history[0].abstained, strategy.history[0].faults) == ([0], {})
    with pytest.raises(RunError, match=r"0 of 11 .*11 had no examples"):
        play(robust(RULES[name]), MODEL, [content(near_one(node), 0) for node in range(11)])


@every_rule
def test_key_order_memory_order_and_extra_metrics_do_not_matter(name):
    arrays = near_one(0)
    odd = content({"b": arrays["b"], "w": np.asfortranarray(arrays["w"])}, extra=[1.0, np.nan])
    expected, _ = play(robust(RULES[name]), MODEL, federation(content(arrays)))
    assert_same(play(robust(RULES[name]), MODEL, federation(odd))[0], expected)


@every_rule
def test_an_inflated_count_weighs_no_more_than_the_cap(name, caplog):
    strategy = robust(RULES[name])
    inflated, _ = play(strategy, MODEL, federation(content(near_one(0), 1e12)))
    assert_same(
        inflated, play(robust(RULES[name]), MODEL, federation(content(near_one(0), 100)))[0]
    )
    assert strategy.history[0].capped == [0]
    assert "capped at 100" in caplog.text


def test_our_encoding_is_flowers():
    for name, array in to_record(WHOLE).items():
        assert array == Array(WHOLE[name])


def test_the_cap_holds_with_two_clients():
    strategy = robust(Mean())
    play(strategy, MODEL, [content(MODEL, 10), content(MODEL, 1e12)])
    assert strategy.history[0].shares[1] == pytest.approx(10 / 11)


def test_the_mean_and_its_metrics_match_flowers():
    def contents():
        return [content(near_one(node), node + 5, loss=float(node)) for node in range(4)]

    ours, our_metrics = play(robust(Mean()), MODEL, contents())
    theirs, their_metrics = play(FedAvg(), MODEL, contents())
    np.testing.assert_allclose(ours["w"], theirs["w"], rtol=1e-6)
    assert dict(our_metrics) == pytest.approx(dict(their_metrics))


WHOLE = {
    "half": np.ones(3, np.float16),
    "bn.running_var": np.ones(2, np.float32),
    "bn.num_batches_tracked": np.array(7),
    "scalar": np.array(1, np.float32),
    "flags": np.array([True, False]),
}


def trained_whole(node, variance=2.0):
    step = np.random.default_rng(node).normal(-0.3, 0.1, 3).astype(np.float16)
    changed = {"half": WHOLE["half"] + step, "bn.num_batches_tracked": np.array(9)}
    return WHOLE | changed | {"bn.running_var": np.full(2, variance, np.float32)}


@every_rule
def test_whole_models_keep_names_shapes_and_types(name):
    result, _ = play(robust(RULES[name]), WHOLE, [content(trained_whole(n)) for n in range(7)])
    assert [(k, v.shape, v.dtype) for k, v in result.items()] == [
        (k, v.shape, v.dtype) for k, v in WHOLE.items()
    ]


@every_rule
@pytest.mark.parametrize("buffers", [None, ["bn.running_var"], [1]])
def test_buffers_do_not_sway_who_is_admitted(name, buffers):
    shares = []
    for variance in (2.0, 1e6):
        strategy = robust(RULES[name], buffers=buffers)
        others = [content(trained_whole(node)) for node in range(1, 7)]
        play(strategy, WHOLE, [content(trained_whole(0, variance)), *others])
        shares.append(strategy.history[0].shares)
    assert shares[0] == shares[1]


def test_one_client_cannot_set_a_buffer_under_a_robust_rule():
    contents = [content(trained_whole(node, 1e9 if node == 3 else 2.0)) for node in range(7)]
    result, _ = play(robust(Median()), WHOLE, contents)
    assert (list(result["bn.running_var"]), result["bn.num_batches_tracked"]) == ([2, 2], 9)


def test_half_precision_saturates_instead_of_overflowing():
    model = {"w": np.full(50, 65000, np.float16)}
    result, _ = play(robust(Flame(noise=1e3)), model, [content({"w": model["w"] - 64})] * 3)
    assert np.isfinite(result["w"]).all()


def test_krum_tells_apart_updates_that_are_tiny_beside_the_weights():
    rng = np.random.default_rng(0)
    model = {"w": rng.normal(0, 0.05, 200_000).astype("f4")}
    scales = [3e-5, 2e-5, 1e-5, 2e-5, 2e-5]
    replies = [
        content({"w": (model["w"] + rng.normal(0, s, 200_000)).astype("f4")}) for s in scales
    ]
    strategy = robust(Krum(attackers=1))
    play(strategy, model, replies)
    assert strategy.history[0].shares[2] == 1


def test_too_few_replies_fail_the_run_with_the_cause():
    with pytest.raises(RunError, match=r"1 of 3 .*client 1: it raised; client 2: no reply"):
        play(robust(Mean()), MODEL, [content(MODEL), Error(2, "it raised"), None])


def test_impossible_set_ups_are_refused_before_any_training():
    with pytest.raises(InputError, match="needs 7 replies"):
        play(robust(Krum(2), fraction_train=0.5), MODEL, [None] * 10)
    with pytest.raises(RunError, match="3 of the 7 nodes"):
        play(robust(Krum(2), connect_timeout=0.1), MODEL, [None] * 3)
    with pytest.raises(InputError, match="no array 'typo'"):
        play(robust(Mean(), buffers=["typo"]), MODEL, [None] * 3)
    with pytest.raises(InputError, match=r"such as Median\(\)"):
        RobustFedAvg(Median)


def test_a_rule_cannot_make_the_model_non_finite():
    broken = SimpleNamespace(aggregate=lambda u: Combined(u.matrix[0] * np.nan, u.counts))
    with pytest.raises(RunError, match="non-finite"):
        play(robust(broken), MODEL, [content(MODEL)] * 2)


def test_sampling_follows_the_seed_and_the_round():
    def sampled(seed, number):
        strategy = RobustFedAvg(seed=seed, fraction_train=0.25)
        play(strategy, MODEL, [content(MODEL)] * 20, number)
        return strategy.history[0].sampled

    assert len(sampled(0, 1)) == 5
    assert sampled(0, 1) == sampled(0, 1) != sampled(0, 2) != sampled(1, 2)


def test_evaluation_survives_bad_replies():
    strategy, grid = RobustFedAvg(), LocalGrid(None, 4)
    sent = strategy.configure_evaluate(1, to_record(MODEL), ConfigRecord(), grid)
    bodies = [
        content({}, 1, loss=1.0),
        content({}, 3, loss=3.0, extra=1),
        content({}, -4, loss=9.0),
    ]
    bodies.append(content({}, 2, loss=np.nan))
    replies = [Message(body, reply_to=message) for body, message in zip(bodies, sent, strict=True)]
    assert dict(strategy.aggregate_evaluate(1, replies)) == {"loss": 2.5, "extra": 1}


def test_the_legacy_adapter_has_the_same_rules_and_checks():
    manager, ok = SimpleClientManager(), Status(Code.OK, "")
    proxies = [SimpleNamespace(cid=f"{node:02}") for node in range(11)]
    for proxy in proxies:
        manager.register(proxy)
    strategy = LegacyRobustFedAvg(Median())
    strategy.configure_fit(1, ndarrays_to_parameters(list(MODEL.values())), manager)
    arrays = [list(near_one(node).values()) for node in range(11)]
    arrays[0][0] *= np.nan
    results = [FitRes(ok, ndarrays_to_parameters(each), 10, {}) for each in arrays]
    parameters, _ = strategy.aggregate_fit(1, list(zip(proxies, results, strict=True)), [])
    expected, _ = play(robust(Median()), MODEL, federation())
    assert_same(dict(zip(MODEL, parameters_to_ndarrays(parameters), strict=True)), expected)
    assert strategy.history[0].rejected == {"00": "non-finite values"}
    losses = [(proxies[0], EvaluateRes(ok, loss, 5, {})) for loss in (1.0, 3.0, np.nan)]
    assert strategy.aggregate_evaluate(1, losses, [])[0] == 2


def test_importing_the_strategies_does_not_import_torch():
    code = (
        "import sys, fbftl_flwr.aggregators, fbftl_flwr.strategies; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_backbone_is_sent_once_and_again_when_the_cache_is_lost(empty_cache, monkeypatch):
    bundles = []

    def watch(message, context, call_next):
        assert list(message.content["arrays"]) == ["head.w"]
        if protocol.BUNDLE in message.content:
            bundles.append(message.content["config"]["server-round"])
        return call_next(message, context)

    def forget_after_round_two(number, arrays):
        monkeypatch.setattr(backbone, "_bundles", BundleCache())
        if number == 2:
            cache.clear("received")

    app = ClientApp(mods=[watch, backbone_mod])

    @app.train()
    def train(message, context):
        arrays = from_record(message.content["arrays"])
        assert list(arrays) == ["backbone.w", "head.w"]
        return Message(
            content({k: v + arrays["backbone.w"] for k, v in arrays.items()}), reply_to=message
        )

    def pretrain(arrays):
        return to_record({"backbone.w": np.ones(2), "head.w": np.zeros(2)})

    stock = FedAvg(fraction_evaluate=0.0, min_train_nodes=1, min_available_nodes=1)
    result = Pretraining(FrozenBackbone(stock), pretrain).start(
        LocalGrid(app, 1), to_record({}), num_rounds=4, evaluate_fn=forget_after_round_two
    )
    assert bundles == [1, 3]
    assert_same(from_record(result.arrays), {"backbone.w": np.ones(2), "head.w": np.full(2, 4.0)})


@pytest.mark.parametrize(("digest", "problem"), [("../../x", "malformed"), ("0" * 64, "not match")])
def test_a_server_cannot_choose_a_cache_file(digest, problem):
    LocalGrid(None, 1)
    records = {protocol.BUNDLE_LABEL: ConfigRecord({"digest": digest})}
    message = Message(RecordDict(records | {protocol.BUNDLE: to_record(MODEL)}), 0, "train")
    with pytest.raises(ValueError, match=problem):
        BundleCache().open(message)
