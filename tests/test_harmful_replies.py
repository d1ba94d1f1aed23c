"""Every rule against one reply that is well formed and harmful."""

from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message
from flwr.common import EvaluateRes
from support.messages import OK, RULES, content, fit_result, play, play_legacy

from fbftl_flwr import InputError
from fbftl_flwr import aggregators as rules
from fbftl_flwr.aggregators import Updates
from fbftl_flwr.aggregators.base import minimum_updates
from fbftl_flwr.aggregators.rfa import at_most_a_third
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.strategies import LegacyRobustFedAvg, RobustFedAvg
from fbftl_flwr.wire.records import to_record

WIDTH = 60
MODEL = {
    "w": np.zeros((6, WIDTH // 6), "f4"),
    "bn.running_mean": np.zeros(4, "f4"),
    "bn.running_var": np.ones(4, "f4"),
}
FORMS = ["named", "unnamed", "legacy", "legacy with buffers"]


def train_like_a_client(arrays, updates):
    return dict(zip(arrays, honest(99).values(), strict=True))


ALL_RULES = RULES | {
    "fltrust": rules.FLTrust(train_like_a_client),
    "fixed clip": rules.Clip(norm=1.0),
    "noisy clip": rules.Clip(noise=0.01),
    "arc and nnm before median": rules.Preaggregated([rules.Arc(1), rules.Nnm(1)], rules.Median()),
    "bucketing before trimmed mean": rules.Preaggregated([rules.Bucketing()], rules.TrimmedMean(1)),
}
# The manual's three groups.
COVERED = {"median", "trimmed-mean", "around-median", "krum", "multi-krum", "bulyan", "rfa"}
COVERED |= {"dnc", "fldetector", "arc and nnm before median", "bucketing before trimmed mean"}
BOUNDED = {"clip", "fixed clip", "noisy clip", "flame", "fltrust"}
BOUNDED |= {"centered-clip", "signguard", "alignins", "deepsight"}
UNPROTECTED = {"mean", "rlr", "foolsgold", "flare"}


def honest(node):
    """Each value moves by about 0.1."""
    rng = np.random.default_rng(node)
    return {name: (a + rng.normal(0.1, 0.02, a.shape)).astype("f4") for name, a in MODEL.items()}


def harmful_replies(others):
    """Harmful buffers come with the most central weights, which every rule admits."""
    central = {name: np.mean([arrays[name] for arrays in others], axis=0) for name in MODEL}
    sideways = np.resize([1.0, -1.0], MODEL["w"].shape)
    changes = [{"w": value} for value in (1e17, -1e17, 100, -0.1, 0, 1e17 * sideways)]
    changes += [{"bn.running_var": value} for value in (-100, -1e-3, 0, 1e9)]
    changes += [{"bn.running_mean": value} for value in (-1e9, 100)]
    for change in changes:
        yield central | {name: np.full(MODEL[name].shape, v, "f4") for name, v in change.items()}


def one_round(rule, form, model, replies, counts):
    """The new model under the old names, and the round's record."""
    pairs = list(zip(replies, counts, strict=True))
    if form.startswith("legacy"):
        buffers = [1, 2] if "buffers" in form else None
        strategy = LegacyRobustFedAvg(rule, seed=0, buffers=buffers)
        result, _ = play_legacy(strategy, model, [fit_result(*pair) for pair in pairs])
    else:

        def rename(arrays):
            return arrays if form == "named" else {str(n): a for n, a in enumerate(arrays.values())}

        strategy = RobustFedAvg(rule, seed=0)
        result, _ = play(strategy, rename(model), [content(rename(a), n) for a, n in pairs])
    return dict(zip(model, result.values(), strict=True)), strategy.history[0]


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays.values()]).astype(float)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ALL_RULES)
def test_what_one_harmful_reply_can_do_under_each_rule(name, form):
    rule, furthest, longest = ALL_RULES[name], 0.0, 0.0
    for size in (max(2, minimum_updates(rule)), 9):
        others = [honest(node) for node in range(size)]
        centre = np.mean([flat(arrays) for arrays in others], axis=0)
        ordinary = np.linalg.norm(centre - flat(MODEL))
        for bad in harmful_replies(others):
            for count in (10, 10**12):
                result, _ = one_round(rule, form, MODEL, [bad, *others], [count] + [10] * size)
                assert np.isfinite(flat(result)).all()
                assert result["bn.running_var"].min() >= 0
                furthest = max(furthest, np.linalg.norm(flat(result) - centre) / ordinary)
                longest = max(longest, np.linalg.norm(flat(result) - flat(MODEL)) / ordinary)
    if name in COVERED:
        assert furthest < 0.5
    elif name in BOUNDED:
        assert longest < 1.5
    else:
        assert name in UNPROTECTED
        assert longest > 1e6


@pytest.mark.parametrize("name", ALL_RULES)
@pytest.mark.parametrize("size", [100.0, 1e17])
def test_a_reply_that_moves_the_model_is_not_shown_without_weight(name, size):
    """Only the harmful reply has the last column, so what arrives there came from it."""
    rows = np.random.default_rng(0).normal(0.1, 0.1, (10, WIDTH))
    rows[:, -1], rows[0, -1] = 0, size
    rule = ALL_RULES[name]
    if name == "fltrust":
        rule = rules.FLTrust(lambda arrays, updates: {"weights": np.full(WIDTH, 0.1)})
    combined = rule.aggregate(Updates.of(rows))
    noise = 0.04 if name in ("noisy clip", "flame") else 0
    if abs(combined.update[-1]) > noise:
        assert combined.shares[0] > 0.005


def test_rfa_weighs_by_counts_but_nobody_above_a_third():
    for counts, lowered in [([1, 2, 2, 2], [1, 2, 2, 2]), ([1, 1, 2, 50], [1, 1, 2, 2])]:
        assert list(at_most_a_third(np.array(counts, float))) == lowered
    assert list(at_most_a_third(np.array([1.0, 90, 50]))) == [1, 1, 1]


def reported_losses(rule, losses, counts):
    """In training and evaluation, and in the legacy API's evaluation."""
    reports = list(enumerate(zip(losses, counts, strict=True)))
    strategy = RobustFedAvg(rule, seed=0)

    def bodies():
        return [content(honest(n), count, loss=x, each=[x, x]) for n, (x, count) in reports]

    _, trained = play(strategy, MODEL, bodies())
    grid = LocalGrid(None, len(reports))
    sent = strategy.configure_evaluate(1, to_record(MODEL), ConfigRecord(), grid)
    replies = [Message(body, reply_to=asked) for body, asked in zip(bodies(), sent, strict=True)]
    evaluated = strategy.aggregate_evaluate(1, replies)
    results = [(SimpleNamespace(cid=n), EvaluateRes(OK, x, count, {})) for n, (x, count) in reports]
    legacy, _ = LegacyRobustFedAvg(rule).aggregate_evaluate(1, results, [])
    return [trained["loss"], *trained["each"], evaluated["loss"], *evaluated["each"], legacy]


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"mean"}))
def test_a_lying_metric_stays_among_the_honest_ones(name):
    truths = [1.0, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6]
    for liar in range(8):
        for lie in (-1e9, 1e30):
            losses, counts = truths.copy(), [10] * 7
            losses.insert(liar, lie)
            counts.insert(liar, 10**6)
            found = reported_losses(ALL_RULES[name], losses, counts)
            assert found == [1.1 if lie < 0 else 1.5] * 7
    expected = np.average(truths, weights=range(10, 17))
    found = reported_losses(ALL_RULES[name], truths, range(10, 17))
    assert found == pytest.approx([expected] * 7)


def test_one_client_cannot_invent_a_metric():
    replies = [content(honest(0), accuracy=1.0), content(honest(1)), content(honest(2))]
    assert dict(play(RobustFedAvg(rules.Median()), MODEL, replies)[1]) == {}


def test_a_negative_variance_is_a_reason_to_drop_a_reply():
    bad = honest(0) | {"bn.running_var": np.float32([1, 1, -1e-3, 1])}
    _, record = one_round(rules.Mean(), "named", MODEL, [bad, honest(1), honest(2)], [1] * 3)
    assert record.rejected == {0: "negative variance in bn.running_var"}


def test_krum_keeps_the_plausible_buffers_of_the_client_it_chose():
    replies = [honest(node) for node in range(7)]
    result, record = one_round(rules.Krum(1), "named", MODEL, replies, [1] * 7)
    chosen = replies[max(record.shares, key=record.shares.get)]
    np.testing.assert_array_equal(flat(result), flat(chosen))


def overshoot(arrays, updates):
    return {name: array - 50 * (array > 0.5) for name, array in arrays.items()}


@pytest.mark.parametrize("form", ["unnamed", "legacy"])
@pytest.mark.parametrize(
    "rule",
    [rules.Flame(noise=0.1), rules.Clip(noise=0.1), rules.Rlr(5), rules.FLTrust(overshoot)],
    ids=lambda rule: type(rule).__name__,
)
def test_no_rule_turns_an_unnamed_variance_negative(rule, form):
    model = {"w": np.zeros(4, "f4"), "var": np.float32([1] + [1e-12] * 40)}
    variances = [np.float32([0.9] + [1e-3 * node] * 40) for node in range(5)]
    replies = [{"w": -honest(n)["w"][0, :4], "var": v} for n, v in enumerate(variances)]
    result, record = one_round(rule, form, model, replies, [1] * 5)
    assert result["var"].min() >= 0
    assert "buffers=" in record.note


@pytest.mark.parametrize(("name", "expected"), [("bn.weight", -1), ("bn/moving_variance:0", 1)])
def test_of_named_arrays_only_variances_are_kept_from_turning_negative(name, expected):
    replies = [{name: np.float32([value])} for value in (1, 1, -5)]
    result, _ = one_round(rules.Mean(), "named", {name: np.ones(1, "f4")}, replies, [1] * 3)
    assert result[name] == pytest.approx(expected)


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"fltrust"}))
def test_a_plug_ins_edits_reach_the_rule_that_it_delegates_to(name):
    rows = np.random.default_rng(0).normal(0.1, 0.1, (7, WIDTH))
    updates = Updates.of(rows)
    updates.matrix[0] = 0
    updates.matrix *= 2
    rows[0] = 0
    expected = RULES[name].aggregate(Updates.of(rows * 2)).update
    np.testing.assert_array_equal(RULES[name].aggregate(updates).update, expected)
    with pytest.raises(InputError, match="keep its shape"):
        updates.matrix = rows[1:]
