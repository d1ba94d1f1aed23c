"""Methods describe themselves, and a user's own can do all that a built-in one can."""

import json
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.processes import ROOT
from support.scenarios import ADAPTIVE, as_options, own, run

import fbftl_flwr
from fbftl_flwr import InputError, aggregators, attacks, load_scenario
from fbftl_flwr.defenses import Guarded, train_detector
from fbftl_flwr.methods import catalogue
from fbftl_flwr.methods.discovery import catalogue_text
from fbftl_flwr.scenario.methods import create

ENTRIES = [(stage, entry) for stage, entries in catalogue.CATALOGUE.items() for entry in entries]


def test_the_catalogue_is_current():
    assert catalogue.FILE.read_text() == catalogue_text(), "run `make generate`"


@pytest.mark.parametrize(("stage", "entry"), ENTRIES, ids=[entry.path for _, entry in ENTRIES])
def test_a_scenario_gives_each_class_with_its_own_defaults(stage, entry):
    chosen = {stage.key: entry.about.name, entry.about.switch: True, "clients.attackers": 1}
    scenario = load_scenario(overrides={key: value for key, value in chosen.items() if key})
    told = [1] * (catalogue.TOLD_ATTACKERS in entry.keys)
    assert create(scenario, stage) == pkgutil.resolve_name(entry.path)(*told)


def test_list_shows_each_method_with_its_settings():
    listing = " ".join(subprocess.check_output(["fbftl", "list"], text=True).split())
    for _, entry in ENTRIES:
        about = entry.about
        assert all(text in listing for text in (about.summary, about.assumes, *entry.keys))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: aggregators.Clip(norm=0), "Clip: norm must be above 0"),
        (lambda: aggregators.Krum(-1), "attackers must be at least 0"),
        (lambda: attacks.FbFtl(matching="all"), "matching must be one of"),
    ],
)
def test_the_library_keeps_the_limits_of_the_scenario(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_the_manuals_three_new_methods_take_one_file_each(processes):
    shutil.copytree(ROOT / "fbftl_flwr", "fbftl_flwr")
    page = (ROOT / "docs/extending.md").read_text()
    files = re.findall(r"```python\n(# file: (fbftl_flwr/\S+)\n.*?)```", page, re.S)
    assert [name.split("/")[1] for _, name in files] == ["aggregators", "attacks", "defenses"]
    for code, name in files:
        Path(name).write_text(code)
    fbftl = [sys.executable, "-m", "fbftl_flwr"]
    processes.start(sys.executable, "-m", "fbftl_flwr.methods.discovery").finish()
    listing = processes.start(*fbftl, "list").finish()
    assert all(
        text in listing for text in ("defense.shortest=1", "attack.rows=3", "defense.radius")
    )
    settings = {"defense.aggregator": "shortest", "defense.shortest": 2, "attack.name": "stripe"}
    settings |= {"attack.rows": 6, "defense.inference": "blur", "defense.radius": 2}
    processes.start(*fbftl, "run", *as_options(settings), "--out", "out").finish()
    result = json.loads(Path("out/result.json").read_text())
    assert result["ignored_settings"] == ["attack.steps"]
    assert result["trigger"]["images_changed"] == 64
    shares = json.loads(Path("out/rounds.jsonl").read_text().splitlines()[0])["attacked"]["shares"]
    assert sorted(shares.values()) == [0, 0.5, 0.5]
    processes.start(*fbftl, "export", "out").finish()
    assert "softmax" in torch.export.load("out/model.pt2").graph_module.code  # The blur's weights.
    refusal = processes.start(*fbftl, "run", "--set", "attack.rows=0").finish(2)
    assert "attack.rows: must be greater than or equal to 1" in refusal


def test_an_own_defence_at_inference_is_scored_saved_and_attacked(plan):
    defended = {"defense.inference": own("Quantise"), "defense.inference_options.levels": 4}
    result = run(defended | {"attack.name": "none"}, "out")
    model, test = fbftl_flwr.load_model("out"), plan.data.test
    accuracy = (model(test.pixels("cpu")).argmax(dim=1) == test.labels).float().mean()
    assert accuracy == pytest.approx(result.accuracy, abs=0.01)
    assert result.accuracy < run({"attack.name": "none"}).accuracy
    # Rounding has no gradient, which must not pass for a defence.
    adaptive = ADAPTIVE | {"attack.tau": 0.5, "attack.target": 8, "attack.adaptive_steps": 15}
    adaptive |= defended | {"rounds": 0, "evaluation.triggered": 32}
    by_gradient, straight_through = (run(adaptive | {"attack.restarts": n}) for n in (1, 2))
    assert by_gradient.verdict.kind == "not-measured"
    assert straight_through.attack_success.attacked.low > 0.4
    with pytest.raises(InputError, match="levels must be at least 2"):
        run(defended | {"defense.inference_options.levels": 1})


def test_an_own_pretraining_defence_makes_the_model():
    result = run({"defense.pretraining": own("Untrained"), "attack.name": "none"})
    assert result.accuracies.pretrained.high < 0.3


def test_an_own_rule_is_told_f_and_gets_the_server_context():
    settings = {"defense.aggregator": own("DropWorst"), "attack.name": "square"}
    scores = run(settings | {"attack.poison_rate": 1}).aggregation
    assert (scores.told_attackers, scores.attackers_turned_away) == (1, 1)
    with pytest.raises(InputError, match="0 leaves no pre-trained model or public data"):
        run(settings | {"pretrain.epochs": 0})
    with pytest.raises(InputError, match="give the strategy server="):
        aggregators.FLTrust().aggregate(aggregators.Updates.of([[1.0], [2.0]]))


def test_scoring_and_the_attacker_see_what_the_deployed_eraser_answers(plan, learner):
    reference = learner.reference
    detector = train_detector(reference, plan.data.public, steps=20)
    changed = {name: -array for name, array in learner.pretrained.items()}
    deployed = Guarded(learner.model(changed), reference.fast, detector).eval()
    pixels = plan.data.test[:16].pixels("cpu")
    pixels[::2, :, 8:20, 8:20] = torch.rand(12, 12, generator=torch.Generator().manual_seed(0))
    expected, found = deployed(pixels), deployed.inspect(pixels)
    assert 0 < found["flagged"].sum() < 16
    close = {"atol": 0.1, "rtol": 0.02}
    torch.testing.assert_close(deployed.decide(deployed.model(pixels), found), expected, **close)
    for flagged in (True, False):
        logits, _, margin = deployed.route(pixels, flagged=flagged)
        assert torch.equal(margin > 0, found["flagged"] == flagged)
        torch.testing.assert_close(logits[margin > 0], expected[margin > 0], **close)
