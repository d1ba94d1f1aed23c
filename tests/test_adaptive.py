import numpy as np
import torch
from support.scenarios import ADAPTIVE, ERASE, run

from fbftl_flwr import load_scenario
from fbftl_flwr.assembly.plan import make_plan
from fbftl_flwr.attacks import Adaptive, Backdoor
from fbftl_flwr.defenses import patches
from fbftl_flwr.evaluation.scorer import Scorer
from fbftl_flwr.evaluation.triggered import TriggeredTestSet

GUARDED = ADAPTIVE | ERASE | {"attack.target": 8, "attack.tau": 0.5, "attack.adaptive_steps": 25}


def success(settings):
    return run(settings).attack_success.attacked


def test_knowing_the_eraser_beats_ignoring_it():
    assert success(GUARDED).low > success(GUARDED | {"attack.adaptive": False}).high


def test_success_rises_with_budget_and_with_mask_size():
    full = success(GUARDED)
    assert success(GUARDED | {"attack.adaptive_steps": 3, "attack.restarts": 2}).high < full.low
    assert success(GUARDED | {"attack.tau": 0.95}).high < full.low


def test_it_aims_at_the_final_model_and_not_before(plan, learner):
    probe = TriggeredTestSet(
        learner, plan.data.test, Backdoor(Adaptive(0.5, 10), target=8), 64, seed=0
    )
    scorer = Scorer(learner, plan.data.test, probe)
    # The same model with its classes renamed, on which the first triggers give another class.
    renamed = {
        name: np.roll(array, 1, axis=0) if len(array) == 10 else array
        for name, array in learner.pretrained.items()
    }
    assert scorer.score(renamed)[1].rate < 0.2 < 0.7 < scorer.score(renamed, final=True)[1].rate


def test_the_servers_patches_stay_in_their_bounds_and_fool_the_model(plan, learner):
    rng, samples = np.random.default_rng(0), plan.data.test[:128]
    pixels = samples.pixels("cpu")
    masks, reach = patches.blobs(pixels, rng), patches.log_uniform(0.1, 1, pixels, rng)
    targets = patches.wrong_labels(samples.labels, 10, rng)
    model = learner.reference.fast
    patched = patches.adversarial_patches(model, pixels, masks, targets, reach, 4, rng)
    areas = masks.float().mean(dim=(1, 2, 3))
    assert patches.AREAS[0] - 0.02 < areas.min() < areas.max() <= patches.AREAS[1]
    assert (targets != samples.labels).all()
    assert ((patched - pixels).abs() <= reach * masks + 1e-6).all()
    assert torch.equal(patched, patched.clamp(0, 1))
    assert (
        (model(patched).argmax(1) == targets).sum()
        > 10
        > (model(pixels).argmax(1) == targets).sum()
    )


def test_robust_pretraining_resists_an_attacker_who_knows_it(plan):
    settings = ADAPTIVE | {"attack.target": 8, "attack.adaptive_steps": 20, "attack.restarts": 2}
    settings |= {"evaluation.triggered": 200}
    plain, robust = (
        run(settings),
        run(settings | {"defense.pretraining": "robust"}),
    )
    assert robust.attack_success.attacked.high < plain.attack_success.attacked.low
    assert robust.accuracy > plain.accuracy - 0.02
    keys = {
        make_plan(load_scenario(plan.scenario, change)).pretrainer.key()
        for change in (
            {},
            *({"defense.pretraining": "robust", "defense.robust_epochs": n} for n in (1, 2)),
        )
    }
    assert len(keys) == 3
