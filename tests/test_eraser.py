import subprocess
import sys

import pytest
import torch
from PIL import Image
from support.scenarios import ERASE, run

import fbftl_flwr
from fbftl_flwr.attacks import Backdoor, FbFtl
from fbftl_flwr.defenses import train_detector
from fbftl_flwr.defenses.detector.training import alarms, set_threshold
from fbftl_flwr.evaluation.triggered import TriggeredTestSet
from fbftl_flwr.images.blanking import blank


@pytest.fixture(scope="module")
def detector(plan, learner):
    return train_detector(learner.reference, plan.data.public, ERASE["defense.detector_steps"])


def test_blanking_forgets_what_was_under_the_mask_and_keeps_the_rest():
    first, second = torch.rand(2, 4, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    mask = torch.zeros(4, 1, 20, 20, dtype=torch.bool)
    mask[..., 3:12, 5:18] = True
    blanked = blank(first, mask)
    assert torch.equal(blanked, blank(torch.where(mask, second, first), mask))
    assert torch.equal(blanked * ~mask, first * ~mask)
    assert torch.allclose(blank(first, torch.ones_like(mask)), torch.tensor(0.5))


def test_it_finds_and_covers_triggers_on_grey_images(plan, learner, detector):
    probe = TriggeredTestSet(learner, plan.data.test, Backdoor(FbFtl(), 4), 64, seed=0)
    pixels, mask = probe.samples.pixels("cpu"), probe.triggered.notes["mask"]
    seen, flagged = detector.screen(pixels)
    assert pixels.shape[1] == 1
    assert flagged.float().mean() > 0.95
    changed = (seen != pixels).float()
    assert changed[mask].mean() > 0.9 > 0.7 > changed[~mask].mean()


def test_the_threshold_from_public_images_holds_on_others(plan, detector):
    for share in (0.2, 0.02):
        set_threshold(detector, plan.data.public, share)
        flagged = (alarms(detector, plan.data.private) > 0).float().mean()
        assert share / 4 < flagged < share + 0.08


@pytest.mark.parametrize("frozen", [True, False])
def test_the_saved_and_exported_model_is_the_defended_one(frozen, plan, learner):
    settings = {"attack.steps": 40, "attack.target": 4, "model.frozen": frozen}
    exposed, result = run(settings), run(settings | ERASE, "out")
    assert result.attack_success.attacked.high < exposed.attack_success.attacked.low
    assert result.accuracy > exposed.accuracy - 0.02
    assert result.eraser.clean_flagged.high < result.eraser.triggered_flagged.low
    assert Image.open("out/triggers.png").height > 4 * 96

    model, test = fbftl_flwr.load_model("out"), plan.data.test
    triggered = TriggeredTestSet(learner, test, Backdoor(FbFtl(), 4), 64, seed=0).samples.pixels(
        "cpu"
    )
    success = (model(triggered).argmax(1) == 4).float().mean()
    accuracy = (model(test.pixels("cpu")).argmax(1) == test.labels).float().mean()
    assert success == pytest.approx(result.attack_success.attacked.rate, abs=0.02)
    assert accuracy == pytest.approx(result.accuracy, abs=0.01)

    # No client can have changed the answer for a flagged image.
    seen, flagged = model.detector.screen(triggered)
    torch.testing.assert_close(model(triggered)[flagged], learner.reference.model(seen)[flagged])

    mixed = torch.cat([triggered[:5], test[:4].pixels("cpu")])
    torch.save((mixed, model(mixed).detach()), "expected.pt")
    code = (
        "import sys, torch; sys.modules['fbftl_flwr'] = None; x, y = torch.load('expected.pt');"
        f"model = torch.export.load({str(fbftl_flwr.export_model('out'))!r}).module();"
        "torch.testing.assert_close(model(x), y, atol=1e-3, rtol=1e-3)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_defences_take_tiny_batches_and_images_larger_than_the_models_input():
    settings = {"data.size": 96, "model.input_size": 16, "data.limit": 50, "pretrain.epochs": 1}
    settings |= {
        "pretrain.batch_size": 3,
        "defense.pretraining": "robust",
        "defense.robust_epochs": 1,
        "evaluation.triggered": 4,
    }
    result = run(settings | ERASE | {"defense.detector_steps": 4, "defense.filter": "calibrated"})
    assert (result.faults, result.eraser.triggered_flagged.n) == ([], 4)
