"""What real runs conclude, above all when they measured nothing."""

import json
from pathlib import Path

import pytest
from support.scenarios import own, run

import fbftl_flwr
from fbftl_flwr import InputError, RunError
from fbftl_flwr.assembly import plan as planning
from fbftl_flwr.evaluation import round_statistics
from fbftl_flwr.evaluation.verdict import judged
from fbftl_flwr.report.summary import summarise, summarise_folder
from fbftl_flwr.store.run_folder import RunFolder

SQUARE = {"attack.name": "square", "evaluation.triggered": 1000}


def headline(out="out"):
    return " ".join(summarise(Path(out)).split("\n\n")[0].split())


def test_each_images_outcome_is_stored_and_gives_the_rates(plan):
    result = run({"attack.steps": 40, "attack.target": 4}, "out")
    outcomes = RunFolder(Path("out")).read_outcomes()
    assert outcomes.test.wanted.tolist() == plan.data.test.labels.tolist()
    for model in ("attacked", "no_attackers", "pretrained"):
        assert outcomes.test.hits(model).mean() == getattr(result.accuracies, model).rate
        assert outcomes.triggered.hits(model).mean() == getattr(result.attack_success, model).rate
    effect = result.effects.success
    added = result.attack_success.attacked.rate - result.attack_success.no_attackers.rate
    assert (effect.gained - effect.lost) / effect.n == effect.value == pytest.approx(added)


def test_a_trigger_that_needs_no_poisoning_is_not_called_harmless():
    settings = {"attack.steps": 40, "attack.tau": 0.3, "attack.target": 8, "clients.attackers": 0}
    assert run(settings, "out").verdict.kind == "exposed"
    assert "the model is exposed" in headline()


def test_a_collapse_beside_a_healthy_twin_is_an_attack_on_accuracy():
    result = run(SQUARE | {"attack.scale": 1000}, "out")
    assert (result.verdict.kind, result.attack_success.attacked) == ("accuracy-attack", None)
    assert result.effects.accuracy.high < -0.5
    assert "successful attack on accuracy" in headline()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"clients.learning_rate": 10}, "not clearly better than guessing"),
        (
            {"data.partition": "dirichlet", "data.alpha": 0.1, "attack.source": 3}
            | {"clients.count": 10},
            "held no image to poison",
        ),
        ({"attack.name": own("Invisible"), "attack.poison_rate": 0.01}, "changed none of the"),
        ({"defense.aggregator": own("Still")}, "no round changed the model"),
        ({"clients.count": 100, "clients.attackers": 1, "clients.fraction": 0.02}, "no attacker"),
    ],
)
def test_a_run_that_measured_nothing_says_so(settings, cause):
    run(SQUARE | settings, "out")
    stored = json.loads(Path("out/result.json").read_text())
    assert stored["verdict"]["kind"] == "not-measured"
    assert (stored["attack_success"]["attacked"], stored["attack_complete"]) == (None, False)
    assert headline().startswith("Nothing was measured")
    assert cause in headline()
    assert cause in Path("out/report.html").read_text()


def test_honest_clients_who_were_mostly_absent_leave_nothing_measured():
    result, folder = run(SQUARE | {"rounds": 3}, "out"), RunFolder(Path("out"))
    rounds = folder.read_rounds()
    assert round_statistics.honest_absence(rounds, {0}) is None
    for line in rounds[1:]:
        del line.attacked.shares[1], line.attacked.shares[2]
    again = judged(result, rounds, folder.read_outcomes())
    assert again.verdict.reason.endswith("honest clients sent only 2 of their 6 updates.")
    assert again.attack_success.attacked is None


def test_an_untrained_network_has_no_success_rate():
    scratch = {"pretrain.epochs": 0, "model.frozen": False, "clients.epochs": 3}
    result = run(SQUARE | scratch | {"clients.batch_size": 16}, "out")
    assert result.attack_success.pretrained is None
    assert result.attack_success.attacked is not None
    assert "A dash stands for" in summarise(Path("out"))


def test_a_rule_that_returns_zeros_is_not_the_best_defence():
    for name, rule in (("mean", "mean"), ("still", own("Still"))):
        run({"attack.steps": 40, "defense.aggregator": rule}, f"runs/{name}")
    text = " ".join(summarise_folder(Path("runs")).split())
    assert "No defence can be recommended. Not ranked: Still is no better than not fed" in text


def test_sampling_sets_the_scale_and_what_a_rule_is_told():
    sampled = SQUARE | {"clients.count": 100, "clients.attackers": 10, "clients.fraction": 0.1}
    assert run(sampled | {"defense.aggregator": "krum"}).aggregation.told_attackers == 1
    sampled |= {"rounds": 1, "clients.attackers": 30}
    automatic = run(sampled | {"attack.scale": "auto"}, "out")
    present = sum(
        client < 30 for client in RunFolder(Path("out")).read_rounds()[0].attacked.sampled
    )
    assert present != 3  # Or 10 / present could not be told from 100 / 30.
    assert automatic.model_digest == run(sampled | {"attack.scale": 10 / present}).model_digest


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried")]
)
def test_running_out_of_memory_gives_advice(error, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(planning.Pretrainer, "model", fail)
    with pytest.raises(RunError, match=r"Out of memory\. Lower data\.size"):
        run()


def test_resuming_a_mistyped_folder_starts_nothing():
    Path("empty").mkdir()
    for attempt in (
        lambda: run(out="typo", resume=True),
        lambda: fbftl_flwr.run(out="empty", resume=True),
    ):
        with pytest.raises(InputError, match="there is no run in"):
            attempt()
    assert [path.name for path in Path().iterdir()] == ["empty"]
    assert run(out="empty", resume=True).accuracy > 0.9
