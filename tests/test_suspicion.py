"""Suspicion scores, in the strategies and in an audit."""

from pathlib import Path

import numpy as np
import pytest
from flwr.app import Error
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower
from support.messages import RULES, content, fit_result, play, play_legacy
from support.scenarios import run

from fbftl_flwr import InputError
from fbftl_flwr.aggregators import Krum
from fbftl_flwr.report.records import run_records
from fbftl_flwr.report.runs import Run
from fbftl_flwr.report.summary import summarise
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.strategies import LegacyRobustFedAvg, Robust, RobustFedAvg
from fbftl_flwr.wire.suspicion import RandomColumns, evidence_of, scores_of

MODEL = {"w": np.zeros(50, "f4"), "bn.running_mean": np.zeros(2, "f4")}
STRATEGIES = {
    "drop-in": RobustFedAvg,
    "legacy drop-in": lambda **options: LegacyRobustFedAvg(buffers=[1], **options),
    "around": lambda **options: Robust(flower.FedAvg(), **options),
    "around legacy": lambda **options: Robust(legacy.FedAvg(), buffers=[1], **options),
}


def one_round(strategy, factors):
    """Each client's update is about `factor` in every weight. The last one's buffer is odd."""
    rng = np.random.default_rng(len(strategy.history))
    replies = [MODEL | {"w": factor * rng.normal(1, 0.1, 50).astype("f4")} for factor in factors]
    replies[-1]["bn.running_mean"] = np.full(2, 1e3, "f4")
    if isinstance(strategy, legacy.Strategy):
        return play_legacy(strategy, MODEL, list(map(fit_result, replies)))[0]["w"].mean()
    return play(strategy, MODEL, list(map(content, replies)))[0]["w"].mean()


def evidence_in(model, replies):
    sample = RandomColumns(model, np.random.default_rng(0))
    for sender, reply in enumerate(replies):
        sample.add(sender, reply)
    return evidence_of([sample.updates(name, range(len(replies))) for name in model])


def evidence(rows, start=0.0, dtype=float):
    rows = np.array(rows, dtype) + start
    return evidence_in({"w": np.full(rows.shape[1], start, dtype)}, [{"w": row} for row in rows])


def test_evidence_and_scores_by_hand():
    # The logarithms' median is 2, and their median distance from it is 1.
    assert evidence(np.exp([[0], [1], [2], [3], [8]]), 5.0) == [0, 0, 0, 0.67, 4.05]
    # The cosines with the others are 3 / sqrt(10) and 0, so the least spread counts.
    assert evidence([[1, 0]] * 4 + [[0, 1]]) == [0, 0, 0, 0, 6]
    assert evidence([[0, 0]] * 5) == evidence([[1, 2]] * 5) == [0] * 5
    scores = scores_of([{0: 5.0, 1: 5.0}, {0: 5.0}, {0: 0.0}])
    assert scores == pytest.approx({0: 1.44, 1: 1.0})


@pytest.mark.parametrize("size", [1e-12, 1, 1e17])
def test_float32_gives_the_evidence_of_float64(size):
    rows = np.random.default_rng(0).normal(size, size, (9, 50)) * np.linspace(1, 2, 9)[:, None]
    rows[-1] *= -1
    start = -30 * size  # The largest updates' squared lengths are then past float32.
    exact = evidence(rows - start, start)
    assert evidence(rows - start, start, np.float32) == pytest.approx(exact, abs=0.011)
    assert max(exact) > 0


def test_sampled_columns_give_nearly_the_evidence_of_all(monkeypatch):
    rng = np.random.default_rng(0)
    model = {"wide": np.zeros((200, 200)), "short": np.zeros(100), "empty": np.zeros(0)}
    replies = [
        {
            name: rng.normal(0, size, model[name].shape)
            for name, size in zip(model, sizes, strict=True)
        }
        for sizes in [(1, 1, 1)] * 4 + [(1.4, 1, 1), (1, 25, 1)]
    ]
    sampled = evidence_in(model, replies)
    monkeypatch.setattr("fbftl_flwr.wire.suspicion.VALUES_AN_ARRAY", 10**6)
    assert sampled == pytest.approx(evidence_in(model, replies), abs=0.4)
    assert min(sampled[4:]) > 2.5


@pytest.mark.parametrize("rule", RULES)
def test_long_reversed_and_malformed_updates_make_suspects_in_the_third_round(rule):
    strategy = RobustFedAvg(RULES[rule], seed=0)
    for _ in range(3):
        assert strategy.suspects() == []
        one_round(strategy, [10, -1, np.nan] + [1] * 8)
    assert sorted(strategy.suspects()) == [0, 1, 2]
    assert max(strategy.suspicion()[node] for node in range(3, 11)) < 0.5


def test_failures_and_tiny_federations_give_no_evidence():
    strategy = RobustFedAvg()
    play(strategy, MODEL, [Error(2, "failed"), None, *(content(MODEL) for _ in range(4))])
    assert strategy.suspicion() == {}


@pytest.mark.parametrize("kind", STRATEGIES)
def test_suspects_are_excluded_only_when_asked_and_until_they_behave(kind):
    watching, excluding = (STRATEGIES[kind](exclude_suspects=asked) for asked in (False, True))
    rounds = [[11] + [1] * 9] * 4 + [[1] * 10] * 2
    assert [round(one_round(watching, each)) for each in rounds] == [2, 2, 2, 2, 1, 1]
    assert [round(one_round(excluding, each)) for each in rounds] == [2, 2, 1, 1, 1, 1]
    assert [len(record.excluded) for record in excluding.history] == [0, 0, 1, 1, 1, 0]
    (suspect,) = excluding.history[2].excluded
    assert (int(suspect), excluding.history[2].shares[suspect]) == (0, 0)


def test_exclusion_leaves_the_rule_enough_replies():
    strategy = RobustFedAvg(Krum(2), exclude_suspects=True)
    for _ in range(3):
        one_round(strategy, [10, 10] + [1] * 6)
    assert (len(strategy.suspects()), len(strategy.history[-1].excluded)) == (2, 1)


def test_exclusion_is_refused_where_it_cannot_work():
    private = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1.0, 1.0, 5)
    with pytest.raises(InputError, match="guarantee fails under exclude_suspects"):
        Robust(private, exclude_suspects=True)
    summed = [fit_result(MODEL | {"w": MODEL["w"] + 1})] * 5
    with pytest.raises(InputError, match="secure aggregation hides"):
        play_legacy(LegacyRobustFedAvg(exclude_suspects=True), MODEL, summed)
    play_legacy(strategy := LegacyRobustFedAvg(), MODEL, summed)
    assert strategy.suspicion() == {}


def test_an_audit_scores_its_accusations_at_the_end_of_the_attack():
    settings = {"attack.name": "square", "attack.scale": 20, "defense.aggregator": "median"}
    settings |= {"clients.count": 8, "clients.attackers": 2, "attack.stop": 3, "rounds": 6}
    found = run(settings, "first").suspicion
    assert (sorted(found.suspects), found.precision, found.recall) == ([0, 1], 1, 1)
    assert (len(found.scores), found.twin_suspects) == (8, [])
    lines = RunFolder(Path("first")).read_rounds()
    assert scores_of(line.attacked.evidence for line in lines)[0] < found.threshold
    assert "finds 2 of 2 attackers" in " ".join(summarise(Path("first")).split())
    (record,) = run_records([Run.read(Path("first"))])
    assert [key for key in record if "suspicion" in key] == [
        "suspicion.precision",
        "suspicion.recall",
    ]

    brief = run(settings | {"attack.stop": 1}, "second").suspicion
    assert (brief.suspects, brief.precision, brief.recall) == ([], None, 0)
    assert "not an all-clear" in " ".join(summarise(Path("second")).split())
    cached = RunFolder(Path("second")).read_rounds()
    assert cached[-1].no_attackers.evidence == lines[-1].no_attackers.evidence != {}
