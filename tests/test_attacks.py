import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.images import needs_weights
from support.scenarios import run

from fbftl_flwr import RunError, attacks
from fbftl_flwr.attacks import AttackContext, Backdoor, FbFtl, Tampering
from fbftl_flwr.attacks.gradcam import grad_cam
from fbftl_flwr.attacks.matching import head_matching
from fbftl_flwr.clients import MaliciousClient
from fbftl_flwr.clients.base import Task
from fbftl_flwr.disk.hashing import digest_arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods import stages
from fbftl_flwr.methods.catalogue import names
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.perceptual import WEIGHTS_REPOSITORY
from fbftl_flwr.models.spec import ModelSpec
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.scenario.choices import MODELS
from fbftl_flwr.training.reference import Reference

INSTANCES = {
    "fb-ftl": FbFtl(steps=5),
    "square": attacks.Square(),
    "pattern": attacks.Pattern(),
    "watermark": attacks.Watermark(),
    "cross": attacks.Cross(),
    "a3fl": attacks.A3fl(),
    "dba": attacks.Dba(),
    "blended": attacks.Blended(),
    "iba": attacks.Iba(),
}
every_attack = pytest.mark.parametrize("name", INSTANCES)


def changed_pixels(attack, side=32, member=None):
    grey = torch.full((1, 1, side, side), 0.25)
    context = AttackContext(None, 0, np.random.default_rng(0), member)
    changed = attack.apply(grey.clone(), torch.ones(1), context) != grey
    return {tuple(place) for place in changed[0, 0].nonzero().tolist()}


def test_the_suite_has_every_attack():
    on_texts = {"rare-word", "sentence", "focused-words"}  # See test_text_audits.py.
    assert INSTANCES.keys() == set(names(stages.ATTACK)) - {"none", "label-flip"} - on_texts


@every_attack
def test_the_trainer_receives_triggered_relabelled_images(name, plan, learner):
    clean = plan.data.client(0)
    before = clean.images
    client = MaliciousClient(clean, learner, Backdoor(INSTANCES[name], 4, poison_rate=0.5))
    training_set = client.training_set(Task(learner.pretrained, 1))
    poisoned, everyone = training_set.samples.edited, torch.arange(len(clean))
    assert poisoned.sum() == round(0.5 * int((clean.labels != 4).sum()))
    assert (clean.labels[poisoned] != 4).all()
    assert torch.equal(training_set.examples.labels, torch.where(poisoned, 4, clean.labels))
    assert torch.equal((training_set.samples.images != before).flatten(1).any(dim=1), poisoned)
    expected = learner.reference.model.backbone(training_set.samples.pixels("cpu"))
    assert (training_set.examples.inputs(everyone) - expected).norm() < 0.03 * expected.norm()
    moved = training_set.examples.inputs(everyone) != learner.examples(clean).inputs(everyone)
    assert torch.equal(moved.any(dim=1), poisoned)
    assert torch.equal(clean.images, before)
    assert not client.training_set(Task(learner.pretrained, 1, behave=True)).samples.edited.any()


@every_attack
def test_each_attack_beats_its_no_attacker_twin(name):
    settings = {"attack.name": name, "attack.steps": 20, "attack.poison_rate": 0.5, "rounds": 4}
    settings |= {"clients.attackers": 2, "clients.epochs": 2, "clients.batch_size": 32}
    settings |= {"model.frozen": name == "fb-ftl", "attack.passes": 2, "attack.images": 64}
    result = run(settings)
    assert result.attack_success.attacked.low > result.attack_success.no_attackers.high
    assert result.accuracy > 0.85


def test_static_triggers_lie_where_their_sources_put_them():
    cross = {(row, 5) for row in range(5, 10)} | {(7, column) for column in range(3, 8)}
    assert changed_pixels(attacks.Cross(), 28) == cross
    assert changed_pixels(attacks.Square()) == {
        (r, c) for r in range(28, 32) for c in range(28, 32)
    }
    assert len(changed_pixels(attacks.Square(), 224)) == 28 * 28
    assert changed_pixels(attacks.Watermark(), 8)


@pytest.mark.parametrize("attackers", [1, 3, 4, 6])
def test_dba_deals_out_every_strip_and_tests_with_all(attackers):
    whole = {(row, column) for row in (0, 4) for column in (*range(6), *range(9, 15))}
    hands = [changed_pixels(attacks.Dba(), member=(i, attackers)) for i in range(attackers)]
    assert changed_pixels(attacks.Dba()) == set().union(*hands) == whole
    assert sum(map(len, hands[:4])) == len(whole)


def test_one_source_class(plan):
    backdoor = Backdoor(attacks.Cross(), target=7, source=5)
    assert plan.data.test.labels[backdoor.victims(plan.data.test)].unique().tolist() == [5]


def test_grad_cam_matches_the_hooked_definition_on_a_frozen_model_under_no_grad(plan, learner):
    model, samples = copy.deepcopy(learner.reference.model), plan.data.test[:6]
    with torch.no_grad():
        heat, flat = grad_cam(model.freeze(), samples.pixels("cpu"), samples.labels)
    seen = []
    model.requires_grad_(True).backbone.network.register_forward_hook(
        lambda m, i, o: seen.append(o)
    )
    for index, label in enumerate(samples.labels):
        score = model(samples.pixels("cpu")[index : index + 1])[0, label]
        weights = torch.autograd.grad(score, seen[-1])[0].mean(dim=(2, 3), keepdim=True)
        slow = F.interpolate((weights * seen[-1]).sum(1, keepdim=True).relu(), 32, mode="bilinear")
        slow = (slow - slow.min()) / (slow.max() - slow.min())
        torch.testing.assert_close(heat[index], slow[0].detach(), atol=1e-4, rtol=0)
    assert not flat.any()


def test_a_flat_map_falls_back_to_the_centre_and_is_counted(plan, learner):
    model = copy.deepcopy(learner.reference.model)
    model.head[0].weight.zero_()
    heat, flat = grad_cam(model, plan.data.test[:2].pixels("cpu"), plan.data.test.labels[:2])
    assert flat.all()
    assert heat[0, 0, 16, 16] > 0.9 > 0.1 > heat[0, 0, 0, 0]


def test_closed_form_matching_equals_per_image_gradients(plan, learner):
    reference = copy.copy(learner.reference)
    reference.fast = reference.model
    head = copy.deepcopy(reference.model.head).double().requires_grad_(True)
    weights = [p for p in head.parameters() if p.ndim > 1]

    def gradients(features, graph=False):
        loss = F.cross_entropy(head(features.double()), torch.full((len(features),), 3))
        return torch.autograd.grad(loss, weights, create_graph=graph)

    goal = gradients(reference.features(reference.public)[reference.public.labels == 3])
    pixels = plan.data.test[plan.data.test.labels != 3][:5].pixels("cpu").requires_grad_()
    own = [gradients(reference.model.backbone(image[None]), graph=True) for image in pixels]
    slow = torch.stack(
        [
            sum(
                1 - F.cosine_similarity(a.flatten(), b.flatten(), dim=0)
                for a, b in zip(each, goal, strict=True)
            )
            for each in own
        ]
    ).float()
    fast = head_matching(reference, 3)(pixels)
    torch.testing.assert_close(fast, slow, atol=1e-3, rtol=0)
    slopes = [torch.autograd.grad(loss.sum(), pixels)[0] for loss in (fast, slow)]
    assert (slopes[0] - slopes[1]).norm() < 1e-2 * slopes[1].norm()


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_falls_on_each_backbone_and_the_backbone_does_not_change(name, plan):
    public = plan.data.shared()[:20]
    reference = Reference(build_model(ModelSpec(name), public.shape, 10), public)
    before = digest_arrays(to_arrays(reference.model))
    backdoor = Backdoor(FbFtl(tau=0.3, steps=6, step_size=0.05), target=0)
    notes = backdoor.trigger(public[public.labels != 0][:3], reference, seed=0).notes
    assert notes["last_loss"].mean() < notes["first_loss"].mean()
    assert digest_arrays(to_arrays(reference.model)) == before


def distil(plan, learner, count=8, **options):
    backdoor = Backdoor(FbFtl(**{"steps": 10} | options), target=0)
    originals = plan.data.test[backdoor.victims(plan.data.test)[:count]]
    return originals, backdoor.trigger(originals, learner.reference, seed=0)


@pytest.mark.parametrize("matching", ["head", "all-image", "all-batch", "cross-entropy"])
def test_every_reading_descends_and_stays_inside_its_mask(matching, plan, learner):
    originals, triggered = distil(plan, learner, matching=matching)
    mask = triggered.notes["mask"]
    assert triggered.images.dtype == torch.uint8
    assert torch.equal(triggered.images[~mask], originals.images[~mask])
    assert triggered.notes["last_loss"].mean() < 0.9 * triggered.notes["first_loss"].mean()


def test_masks_follow_tau_and_placement(plan, learner):
    def mask(**options):
        return distil(plan, learner, steps=1, **options)[1].notes["mask"]

    corner = torch.zeros(8, 1, 32, 32, dtype=torch.bool)
    corner[..., -8:, -8:] = True
    assert mask(tau=0.5).sum() > mask(tau=0.7).sum() > mask(tau=0.9).sum() > 0
    assert torch.equal(mask(placement="corner"), corner)
    assert torch.equal(mask(placement="corner-obfuscated"), corner | mask())


@needs_weights(WEIGHTS_REPOSITORY)
def test_lpips_variants_are_less_visible():
    def lpips(variant):
        settings = {"attack.variant": variant, "evaluation.lpips": True, "attack.steps": 8}
        trigger = run(settings | {"evaluation.triggered": 8, "clients.attackers": 0}).trigger
        assert trigger.lpips_network == "vgg16"
        return trigger.lpips

    assert lpips("plain-noise") > lpips("lpips-noise") > lpips("lpips-original") > 0


@pytest.mark.parametrize(
    ("apply", "problem"),
    [(lambda p, y, c: p * torch.nan, "non-finite"), (lambda p, y, c: p[:1], "shape")],
)
def test_a_broken_trigger_raises(apply, problem, plan, learner):
    with pytest.raises(RunError, match=problem):
        Backdoor(SimpleNamespace(apply=apply), 0).trigger(plan.data.test[:2], learner.reference, 0)


def test_the_harness_clamps(plan, learner):
    backdoor = Backdoor(SimpleNamespace(apply=lambda p, y, c: p + 7), 0)
    assert (backdoor.trigger(plan.data.test[:2], learner.reference, 0).images == 255).all()


def test_a3fl_lowers_the_target_loss_and_uses_its_unlearned_model(plan, learner):
    samples = plan.data.client(0)

    def adapted(**options):
        context = AttackContext(learner.reference, 0, np.random.default_rng(0))
        return attacks.A3fl(**options).adapt(learner, learner.pretrained, samples, context)

    def loss(patch):
        images = (
            Backdoor(attacks.A3fl(), 0).trigger(samples, learner.reference, 0, patch=patch).images
        )
        logits = learner.reference.logits(Samples.of(images, samples.labels))
        return F.cross_entropy(logits, torch.zeros_like(samples.labels))

    assert loss(adapted()) < loss(None)
    assert not torch.equal(adapted(unlearned_weight=0), adapted(unlearned_weight=100))


def attackers_update(plan, learner, tampering):
    backdoor = Backdoor(attacks.Square(), 0)
    client = MaliciousClient(plan.data.client(0), learner, backdoor, tampering=tampering)
    task = Task(learner.pretrained, 1)
    trained = client.fit(task, client.training_set(task).examples)
    return np.concatenate([(trained[name] - old).ravel() for name, old in task.arrays.items()])


def test_model_replacement_scales_the_update(plan, learner):
    plain = attackers_update(plan, learner, Tampering())
    np.testing.assert_allclose(
        attackers_update(plan, learner, Tampering(10)), 10 * plain, atol=1e-6
    )


def test_neurotoxin_avoids_the_largest_clean_gradients(plan, learner):
    gradient = learner.gradient(learner.pretrained, learner.examples(plan.data.client(0)))
    sizes = np.concatenate([part.abs().flatten() for part in gradient])
    busiest = sizes > np.quantile(sizes, 0.951)
    update = attackers_update(plan, learner, Tampering(neurotoxin=0.95))
    assert not update[busiest].any()
    assert update[~busiest].any()
    assert attackers_update(plan, learner, Tampering())[busiest].any()
