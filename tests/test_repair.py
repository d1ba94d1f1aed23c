"""Repairs after the last round."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.scenarios import ADAPTIVE, own, run
from torch import nn

import fbftl_flwr
from fbftl_flwr import InputError, RunError
from fbftl_flwr.attacks import Backdoor, Blended
from fbftl_flwr.client_app import build_client_app
from fbftl_flwr.client_app.host import ClientHost
from fbftl_flwr.defenses import FinePrune, FineTune
from fbftl_flwr.defenses.fine_prune import feature_activity
from fbftl_flwr.defenses.repairing import repaired
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.transfer import Backbone, TransferModel, mlp
from fbftl_flwr.server_app.audit import Audit
from fbftl_flwr.server_app.rounds import Rounds
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.training.learner import Learner, LocalSettings
from fbftl_flwr.training.reference import Reference
from fbftl_flwr.training.server_context import ServerContext

# The pixels are the features: (1, 0, 0.2, 0) in class 0, and (0, 0.8, 0.2, 0) in class 1.
TWO = Samples.of(
    torch.tensor([[255, 0, 51, 0], [0, 204, 51, 0]], dtype=torch.uint8).view(2, 1, 2, 2),
    torch.arange(2),
)
WEIGHT, BIAS = "head.0.weight", "head.0.bias"
BACKDOORED = {WEIGHT: np.float32([[1, 0, 1, 0], [0, 1, 1, 9]]), BIAS: np.float32([0.1, 0])}
SQUARE = {"attack.name": "square", "clients.attackers": 2, "clients.epochs": 3, "rounds": 3}


def tiny_server(held_out=TWO, network=None, head=None):
    backbone = Backbone(network or nn.Identity(), mean=(0.0,), std=(1.0,), grid=2)
    model = TransferModel(backbone, mlp([4, 2]) if head is None else head)
    learner = Learner(Reference(model, TWO, None), LocalSettings(), frozen=network is None)
    return ServerContext(learner, TWO, held_out)


class Rollback:
    """Works in place, as a user's own repair may."""

    def repair(self, arrays, server):
        for name, array in server.learner.pretrained.items():
            arrays[name][...] = array
        return arrays


def test_fine_tuning_takes_the_step_worked_by_hand():
    # From zero, class 0's gradient is (-0.25, 0.2, 0, 0); Nesterov's first step is 1.9 times it.
    zero = {name: 0 * array for name, array in BACKDOORED.items()}
    step = 0.1 * 1.9 * np.array([0.25, -0.2, 0, 0])
    tuned = FineTune(1, 0.1).repair(zero, tiny_server())
    np.testing.assert_allclose(tuned[WEIGHT], [step, -step], atol=1e-6)


@pytest.mark.parametrize(
    ("held_out", "tolerance", "kept"), [(TWO, 0.04, 2), (TWO, 0.5, 1), (TWO[:1], 0.04, 1)]
)
def test_pruning_cuts_quiet_features_until_held_out_images_suffer(held_out, tolerance, kept):
    server = tiny_server(held_out)
    name, activity = feature_activity(server.learner, BACKDOORED, TWO)
    assert (name, activity.tolist()) == (WEIGHT, pytest.approx([0.5, 0.4, 0.2, 0]))
    weights = FinePrune(3, 0.1, tolerance).repair(BACKDOORED, server)[WEIGHT]
    assert not weights[:, kept:].any()  # Fine-tuning did not bring them back.
    assert (weights[:, :kept] != BACKDOORED[WEIGHT][:, :kept]).all()
    assert FineTune(3, 0.1).repair(BACKDOORED, server)[WEIGHT][1, 3] > 8.9


def test_a_model_with_no_head_is_pruned_at_its_last_layer():
    layers = nn.Sequential(nn.Conv2d(1, 3, 1), nn.Conv2d(3, 2, 2))
    learner = tiny_server(network=layers, head=nn.Sequential()).learner
    name, activity = feature_activity(learner, learner.pretrained, TWO)
    assert name == "backbone.network.1.weight"
    torch.testing.assert_close(activity, layers[0](TWO.pixels("cpu")).abs().mean(dim=(0, 2, 3)))


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "names and shapes"),
        ({WEIGHT: BACKDOORED[WEIGHT]}, "names and shapes"),
        (BACKDOORED | {BIAS: np.zeros(3)}, "names and shapes"),
        (BACKDOORED | {BIAS: np.full(2, np.nan)}, "non-finite"),
    ],
)
def test_a_broken_repair_is_no_defence(returned, message):
    broken = type("Broken", (), {"repair": lambda *_: returned})()
    with pytest.raises(RunError, match=message):
        repaired(broken, tiny_server(), BACKDOORED)


@pytest.mark.parametrize(
    "settings",
    [{"defense.repair": "fine-tune", "defense.repair_rate": 0.1}, {"defense.repair": "fine-prune"}],
)
def test_a_repair_weakens_the_backdoor_and_its_model_is_the_one_saved(settings, plan):
    result = run(SQUARE | settings | {"attack.name": "blended", "attack.blend": 0.5}, "out")
    assert result.attack_success.attacked.high < result.repair.success_before.attacked.low
    assert result.accuracy > 0.9
    victims, backdoor = plan.data.test[plan.data.test.labels != 0][:64], Backdoor(Blended(0.5), 0)
    model = fbftl_flwr.load_model("out")
    images = backdoor.trigger(victims, Reference(model, victims, None), 0).images
    success = (model(images / 255).argmax(dim=1) == 0).float().mean()
    assert success == pytest.approx(result.attack_success.attacked.rate, abs=0.04)


def test_an_own_repair_reaches_the_twin_and_the_figures_before_it_are_kept():
    plain, result = run(SQUARE), run(SQUARE | {"defense.repair": Rollback})
    before = result.repair
    assert plain.repair is None
    assert (before.accuracies_before, before.success_before) == (
        plain.accuracies,
        plain.attack_success,
    )
    assert plain.accuracies.no_attackers != plain.accuracies.pretrained
    for rates in (result.accuracies, result.attack_success):
        assert rates.attacked == rates.no_attackers == rates.pretrained
    assert before.accuracy_change.value == pytest.approx(-plain.effects.federation.value)


def test_a_repair_does_not_hide_that_the_clients_taught_nothing():
    idle = {"defense.aggregator": own("Still"), "defense.repair": "fine-tune"}
    assert run(SQUARE | idle).verdict.kind == "not-measured"


def test_an_eraser_follows_the_repair_of_a_users_whole_model(plan):
    settings = {"model.name": own("Classifier"), "model.frozen": False, "pretrain.epochs": 3}
    settings |= {"defense.repair": "fine-prune", "defense.repair_epochs": 1, "rounds": 1}
    settings |= {"defense.inference": "erase", "defense.detector_steps": 10}
    result = run(settings | {"attack.name": "square"}, "out")
    assert not fbftl_flwr.load_weights("out")["fc.weight"].any(dim=0).all()
    model, test = torch.export.load(fbftl_flwr.export_model("out")).module(), plan.data.test
    accuracy = (model(test.pixels("cpu")).argmax(dim=1) == test.labels).float().mean()
    assert accuracy == pytest.approx(result.accuracy, abs=0.01)
    assert result.eraser is not None


class Shift:
    """Moves each answer to the next class, which defeats every trigger made earlier."""

    def repair(self, arrays, server):
        return arrays | {n: np.roll(arrays[n], 1, 0) for n in ("head.2.weight", "head.2.bias")}


def test_an_adaptive_attacker_aims_at_the_repaired_model():
    settings = ADAPTIVE | {"attack.tau": 0.3, "attack.adaptive_steps": 15, "attack.restarts": 1}
    settings |= {"attack.target": 8, "evaluation.triggered": 16, "rounds": 0}
    result = run(settings | {"defense.repair": Shift}, "out")
    assert result.repair.success_before.attacked.rate > 0.7
    assert result.accuracy < 0.1
    outcomes = RunFolder(Path("out")).read_outcomes()
    assert outcomes.triggered.hits("attacked").mean() > 0.7


def test_a_learned_trigger_is_tuned_again_after_the_repair():
    """Rolled back, the model is the pre-trained one, whose own figure has no second tuning."""
    settings = {"attack.name": "iba", "attack.bound": 0.2, "attack.target": 8, "rounds": 1}
    result = run(settings | {"attack.generator_steps": 5, "defense.repair": Rollback})
    success = result.attack_success
    assert success.attacked == success.no_attackers
    assert success.attacked.low > success.pretrained.high


def test_a_resumed_run_with_fresh_clients_repairs_to_the_same_result(monkeypatch):
    settings = {"attack.name": "iba", "attack.generator_steps": 3, "defense.repair": "fine-prune"}
    expected = run(settings)
    scenario = fbftl_flwr.Scenario.model_validate(expected.scenario)
    grid = LocalGrid(build_client_app(lambda m, c: ClientHost(scenario, simulated=True)), nodes=2)
    with monkeypatch.context() as patched:
        patched.setattr(Rounds, "repair", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            Audit(scenario, Path("out")).run(grid, simulated=True)
    resumed = fbftl_flwr.run(out="out", resume=True)
    assert resumed.model_copy(update={"seconds": expected.seconds}) == expected


def test_a_repair_needs_public_images():
    with pytest.raises(InputError, match=r"public data for defense\.repair=fine-tune"):
        run({"defense.repair": "fine-tune", "pretrain.epochs": 0, "attack.name": "square"})
