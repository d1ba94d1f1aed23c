"""Colluding attacks on the updates: their arithmetic, and what they do in an audit."""

from pathlib import Path

import numpy as np
import pytest
from support.scenarios import own, run

import fbftl_flwr
from fbftl_flwr import InputError, RunError, load_scenario
from fbftl_flwr.aggregators import FoolsGold, Krum, Median, Updates
from fbftl_flwr.attacks.updates import (
    Alie,
    AttackRound,
    Fang,
    Gaussian,
    Ipm,
    Mimic,
    MinMax,
    MinSum,
    SignFlip,
    Tailored,
)
from fbftl_flwr.methods.catalogue import names
from fbftl_flwr.methods.stages import UPDATE_ATTACK
from fbftl_flwr.report.summary import summarise, summarise_folder
from fbftl_flwr.store.run_folder import RunFolder

HONEST = np.random.default_rng(0).normal(0.5, 1, (7, 40))
# Little public data, so that the rounds have something to teach.
LEARNING = {"data.public_share": 0.04, "pretrain.epochs": 20, "pretrain.seed": 0, "rounds": 6}
LEARNING |= {"clients.count": 10, "clients.attackers": 3, "data.partition": "dirichlet"}
LEARNING |= {"attack.name": "none"}


def step_of(rule, rows, honest=HONEST):
    sent = np.broadcast_to(rows, (3, honest.shape[1]))
    return rule.aggregate(Updates.of(np.vstack([sent, honest])))


def facing(rule, **options):
    return AttackRound.of(HONEST, HONEST[:3], probe=lambda r: step_of(rule, r).update, **options)


@pytest.mark.parametrize(
    ("attack", "sent"),
    [
        (SignFlip(1), -4),
        (Ipm(2), -6),
        (Ipm(), -21),  # (1 + 2 + 6 - 21) / 4 = -3.
        (Alie(1.5), 3 + 1.5 * 7**0.5),
        (MinMax(), 1),
        (MinSum(), 2),
        (Mimic(), 6),
    ],
    ids=str,
)
def test_the_worked_example(attack, sent):
    seen = AttackRound.of([[1], [2], [6]], [[4]])
    assert attack.craft(seen).item() == pytest.approx(sent)


def test_fang_draws_just_outside_the_honest_range():
    honest = np.array([[1, 2, 6], [-1, 2, 6], [-1, -2, -6], [1, -2, -6]]).T
    rows = Fang("trimmed-mean").craft(AttackRound.of(honest, np.zeros((500, 4))))
    np.testing.assert_allclose(rows.min(axis=0), [0.5, -2, -1, 1], atol=0.02)
    np.testing.assert_allclose(rows.max(axis=0), [1, -1, -0.5, 2], atol=0.02)


def test_fang_sends_the_longest_row_that_krum_takes():
    row = Fang().craft(facing(Krum(3)))
    assert (np.sign(row) == -np.sign(HONEST.mean(axis=0))).all()
    assert [step_of(Krum(3), k * row).shares[:3].sum() for k in (1, 2)] == [1, 0]


@pytest.mark.parametrize("direction", ["mean", "sign", "deviation"])
def test_the_closed_forms_lie_on_their_bounds(direction):
    seen = AttackRound.of(HONEST, HONEST[:3])
    between = np.linalg.norm(HONEST[:, None] - HONEST, axis=2)
    farthest = np.linalg.norm(HONEST - MinMax(direction).craft(seen), axis=1).max()
    assert farthest == pytest.approx(between.max())
    summed = np.square(HONEST - MinSum(direction).craft(seen)).sum()
    assert summed == pytest.approx(np.square(between).sum(axis=1).min())


def test_noise_follows_the_updates_size_and_mimic_keeps_its_victim():
    rows = Gaussian(10).craft(AttackRound.of(np.full((2, 5000), 0.01), np.zeros((2, 5000))))
    assert rows.std(axis=1) == pytest.approx([0.1, 0.1], rel=0.05)
    first = AttackRound.of([[0, 0], [1, 0], [9, 0]], [[0, 0]])
    assert Mimic().craft(first).tolist() == [9, 0]
    later = AttackRound.of([[0, 50], [1, 0], [2, 0]], [[0, 0]], memory=first.memory)
    assert Mimic().craft(later).tolist() == [2, 0]


@pytest.mark.parametrize("rule", [Median(), Krum(3), FoolsGold()], ids=str)
def test_tailored_opposes_the_mean_at_least_as_well_as_fixed_attacks(rule):
    def progress(attack):
        return step_of(rule, attack.craft(facing(rule))).update @ HONEST.mean(axis=0)

    fixed = min(map(progress, (Ipm(), Alie(), MinMax(), MinSum(), Fang(), Mimic())))
    assert progress(Tailored()) <= fixed + 0.05 * abs(fixed)


@pytest.mark.parametrize("name", names(UPDATE_ATTACK)[1:])
def test_each_default_lowers_the_accuracy_and_leaves_the_twin_alone(name):
    # These two stay among the honest updates, which matters only to a robust rule.
    rule = {"defense.aggregator": {"mimic": "krum", "min-sum": "median"}.get(name, "mean")}
    unattacked = run(LEARNING | rule)
    result = run(LEARNING | rule | {"attack.update": name}, "out")
    assert result.accuracies.no_attackers == unattacked.accuracies.attacked
    assert (result.verdict.kind, result.attack_complete) == ("accuracy-attack", True)
    assert result.effects.accuracy.high < 0
    said = " ".join(summarise(Path("out")).split())
    assert f"{name} lowers the accuracy" in said and "attack.knowledge=full" in said


@pytest.mark.parametrize("rule", ["krum", "foolsgold", "flame"])
def test_tailored_passes_a_backdoor_that_the_rule_stops(rule):
    settings = LEARNING | {"attack.name": "square", "defense.aggregator": rule}
    settings |= {"data.partition": "iid", "data.public_share": 0.2, "attack.size": 8}
    settings |= {"evaluation.triggered": 300}
    plain, tailored = run(settings), run(settings | {"attack.update": "tailored"})
    assert tailored.attack_success.attacked.low > plain.attack_success.attacked.high
    assert (tailored.verdict.kind, tailored.adaptive, plain.adaptive) == ("backdoor", True, False)


@pytest.mark.parametrize("rule", ["foolsgold", "flame", own("Counting")], ids=lambda s: s[-5:])
def test_probing_does_not_disturb_the_rule(rule):
    settings = {"attack.name": "square", "defense.aggregator": rule, "clients.count": 5}
    assert (
        run(settings | {"attack.update": own("Peeking")}).model_digest == run(settings).model_digest
    )


@pytest.mark.parametrize("name", ["none", "square"])
def test_with_own_knowledge_the_honest_updates_stay_unseen(name):
    def seen_with(knowledge):
        settings = {"attack.update": own("Recording"), "attack.name": name, "rounds": 1}
        result = run(settings | {"clients.count": 7, "attack.knowledge": knowledge})
        assert result.knowledge == knowledge
        return np.load("seen.npz")

    full = dict(seen_with("full"))
    partial = seen_with("own")
    assert (len(full["honest"]), len(partial["honest"])) == (5, 2)
    assert not (partial["honest"][:, None] == full["honest"]).all(axis=2).any()
    assert np.array_equal(partial["honest"], partial["own"]) == (name == "none")
    assert not np.allclose(partial["step"], full["step"])


def test_an_attack_that_does_nothing_or_crashes_is_no_defence():
    alone = {"attack.update": "min-sum", "attack.knowledge": "own", "clients.attackers": 1}
    assert run(alone).verdict.kind == "not-measured"
    with pytest.raises(RunError, match=r"attack\.update failed in round 1"):
        run({"attack.update": own("Peeking"), "attack.update_options.rows": 2})


def test_a_whole_network_that_diverges_is_an_attack_on_accuracy():
    settings = {"attack.update": "gaussian", "attack.strength": 1e6, "model.frozen": False}
    assert run(settings | {"rounds": 4, "model.name": "lenet"}).verdict.kind == "accuracy-attack"


def test_the_attackers_memory_survives_a_stop(monkeypatch):
    settings = {"attack.update": "tailored", "attack.name": "square", "rounds": 3}
    settings |= {"defense.aggregator": "foolsgold", "clients.count": 6, "attack.start": 2}
    expected, save = run(settings, "whole"), RunFolder.save_round

    def save_then_stop(self, line, *rest):
        save(self, line, *rest)
        if line.round == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "save_round", save_then_stop)
        run(settings, "out")
    assert run(settings, "out", resume=True).model_digest == expected.model_digest


def test_an_attack_that_would_undo_a_backdoor_is_refused():
    assert load_scenario(overrides={"attack.update": "ALIE"}).attack.name == "none"
    assert load_scenario(overrides={"attack.update": "tailored"}).attack.name == "fb-ftl"
    with pytest.raises(InputError, match=r"attack\.name: alie would undo square"):
        load_scenario(overrides={"attack.update": "alie", "attack.name": "square"})
    with pytest.raises(InputError, match="attackers who own their clients"):
        load_scenario(overrides={"attack.update": "tailored", "attack.owns": "data"})


@pytest.mark.parametrize("given", [["arc", "nnm"], "arc, nnm", "[arc,NNM]"])
def test_steps_before_the_rule_are_a_list_or_text(given):
    scenario = load_scenario(overrides={"defense.preaggregation": given})
    assert scenario.defense.preaggregation == ("arc", "nnm")


def test_too_few_buckets_for_the_rule_are_refused():
    with pytest.raises(InputError, match="krum after bucketing needs 17 clients"):
        run({"defense.preaggregation": "bucketing", "defense.aggregator": "krum"} | LEARNING)


def test_a_sweep_ranks_rules_by_the_accuracy_that_they_keep():
    defences = [{"label": "none"}, {"label": "nnm", "defense.preaggregation": "nnm"}]
    grid = {"attack.update": ["ipm", "gaussian"], "defence": defences}
    fbftl_flwr.run_sweep(LEARNING | {"data.partition": "iid", "sweep": grid}, out="out", workers=1)
    said = " ".join(summarise_folder(Path("out")).split())
    assert "With no defence, " in said and "lowers the accuracy" in said
    assert "The best defence, nnm, keeps" in said and "no attacker adapted" in said
