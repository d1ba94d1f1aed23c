import copy
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.scenarios import run
from torch import nn

import fbftl_flwr
from fbftl_flwr import InputError, RunError
from fbftl_flwr.attacks import Adaptive, AttackContext, FbFtl
from fbftl_flwr.attacks.base import KnownModel
from fbftl_flwr.attacks.drawing import paint
from fbftl_flwr.data.look_alikes import look_alikes_aside
from fbftl_flwr.defenses.veto import Vetoed
from fbftl_flwr.defenses.witness.calibration import choose_floor
from fbftl_flwr.defenses.witness.holes import grid_of_holes, hiding_masks, hiding_squares
from fbftl_flwr.defenses.witness.network import LARGEST, UNIT, TrainableWitness, Witness, cut
from fbftl_flwr.defenses.witness.views import Views, table_of_powers
from fbftl_flwr.images.samples import Samples, as_8_bits, to_uint8
from fbftl_flwr.images.squares import scaled_side
from fbftl_flwr.report.summary import summarise
from fbftl_flwr.runtime.compute import seeded_torch

VETO = {"defense.inference": "veto", "defense.witness_steps": 100, "defense.veto_grid": 3}
VETO |= {"defense.veto_cost": 0.08}  # Few images calibrate these, so their margin is wide.
VETO |= {"attack.name": "square", "attack.size": 8, "attack.target": 8, "rounds": 1}


def noise(*shape, seed=0):
    return as_8_bits(torch.rand(*shape, generator=torch.Generator().manual_seed(seed)))


def random_witness(pixels, holes, classes, spread=1.0):
    """Untrained, with statistics and a head that make its logits differ by about `spread`."""
    with seeded_torch(0), torch.no_grad():
        network, views = TrainableWitness(pixels.shape[1], classes), cut(pixels[:, None], holes)
        for norm in network.norms:
            norm.momentum = 1.0
        network(views)
        network.head.weight *= spread / network.eval()(views).std(dim=0).mean()
        network.head.bias -= network(views).mean(dim=0)
    return network


def behind_vetoes(model, pixels, size, grid, floor, classes=3, spread=1.0):
    holes = grid_of_holes(scaled_side(size, *pixels.shape[-2:]), grid, *pixels.shape[-2:])
    arrays = random_witness(pixels, holes, classes, spread).exact_arrays()
    arrays |= {"holes": holes.numpy(), "powers": table_of_powers(), "floor": np.array([floor])}
    return Vetoed(model, Views(arrays), size).eval()


def positions(side, height, width):
    for top, left in itertools.product(range(height - side + 1), range(width - side + 1)):
        mask = torch.zeros(1, height, width, dtype=torch.bool)
        mask[:, top : top + side, left : left + side] = True
        yield mask


@pytest.mark.parametrize(("height", "width"), [(8, 8), (13, 13), (7, 12)])
def test_every_position_of_a_patch_lies_in_a_hole(height, width):
    for side, grid in itertools.product(range(1, height), (2, 3, 5)):
        holes = grid_of_holes(side, grid, height, width)
        masks = torch.stack([*positions(side, height, width)])
        inside = (holes[None] | ~masks[:, None]).flatten(2).all(dim=2)
        assert inside.any(dim=1).all() and len(holes) <= grid**2
        assert torch.equal(hiding_squares(holes, side), inside)
        assert torch.equal(hiding_masks(holes, masks), inside)


@pytest.mark.parametrize("width", [16, 32, 63, 64, 224])
def test_the_patch_is_scaled_as_the_attacks_square_is(width):
    painted = paint(torch.zeros(1, 1, width, width), ["#" * 5] * 5, -5, -5)
    assert painted.sum() == scaled_side(5, width, width) ** 2


# With the small spread, logits take a few values, and many probabilities are exactly the floor.
@pytest.mark.parametrize(("floor", "spread"), [(0.25, 1.0), (1 / 3, 0.03)])
def test_no_patch_and_no_model_gets_past_the_bound(floor, spread):
    """Every black and white patch at every position, for a model that always wants the target."""
    images = noise(64, 1, 5, 5)
    vetoed = behind_vetoes(nn.Identity(), images, 2, 2, floor, spread=spread)
    clean = vetoed.views(images)
    assert spread == 1 or (vetoed.views.probabilities(images) == floor).any()
    contents = torch.tensor([*itertools.product((0.0, 1.0), repeat=4)])
    reached = torch.zeros(len(images), 3, dtype=torch.bool)
    obvious = reached.clone()
    for mask in positions(2, 5, 5):
        patched = images[:, None].repeat(1, len(contents), 1, 1, 1)
        patched[:, :, mask] = contents
        found = vetoed.inspect(patched.flatten(0, 1))
        blind = [view for view, hole in enumerate(vetoed.views.holes) if hole[mask].all()]
        obvious |= ~clean[:, blind].any(dim=1)
        for target, wish in enumerate(1e30 * torch.eye(3)):
            answers = vetoed.decide(wish.expand(len(found["vetoes"]), 3), found).argmax(dim=1)
            won = (answers == target).view(len(images), -1).any(dim=1)
            masks = mask.expand_as(images)
            assert not (won & ~vetoed.exposed_masks(clean[..., target], masks)).any()
            reached[:, target] |= won
    bound = vetoed.exposed_classes(clean)
    assert torch.equal(bound, obvious)
    assert reached.any() and not bound.all() and not (reached & ~bound).any()


def test_a_mask_that_no_hole_hides_counts_as_a_success():
    vetoed = behind_vetoes(nn.Identity(), noise(4, 1, 8, 8), 2, 2, 0.3)
    masks = torch.zeros(2, 1, 8, 8, dtype=torch.bool)
    masks[:, :, 0, 0] = masks[1, :, 7, 7] = True
    assert vetoed.exposed_masks(torch.ones(2, 4).bool(), masks).tolist() == [False, True]


@pytest.mark.parametrize("side", [32, 75, 224])
def test_nothing_in_a_hole_reaches_its_view_in_any_batch(side):
    images = noise(3, 3, side, side)
    views = behind_vetoes(nn.Identity(), images, 8, 2, 0.3).views
    clean = views.probabilities(images)
    for view, (hole, content) in enumerate(zip(views.holes, (0, 1, 9, torch.nan), strict=True)):
        found = views.probabilities(images[1:2].masked_fill(hole, content))[0]
        assert torch.equal(found[view], clean[1, view]) and not torch.equal(found, clean[1])


@pytest.mark.parametrize("side", [28, 32, 75])
def test_a_view_is_the_same_in_whole_number_arithmetic(side):
    images = as_8_bits(noise(20, 3, side, side) * noise(20, 1, 1, 1) ** 2)
    (hole, *_), factor = grid_of_holes(side // 4, 3, side, side), -(-side // 32)

    def quotient(whole, divisor):
        return (4 * whole + 1 + 2 * divisor) // (4 * divisor)

    def blocks(values):
        return F.avg_pool2d(values.double(), factor, divisor_override=1).long()

    shown = blocks(hole) == 0
    for image, view in zip(images, cut(images, hole), strict=True):
        seen = quotient(blocks(to_uint8(image)), factor**2)[:, shown[0]]
        centred = seen - quotient(seen.sum(), seen.numel())
        gain = quotient(64 * UNIT, quotient(centred.abs().sum(), seen.numel()) + 2)
        assert torch.equal(view[:3, shown[0]], (centred * gain / 64).clamp(-255, 255).round())


def test_the_witness_computes_exactly_and_as_it_was_trained():
    images, holes = noise(8, 3, 32, 32), grid_of_holes(8, 2, 32, 32)
    network, views = random_witness(images, holes, 5), cut(images[:, None], holes)
    witness = Witness(network.exact_arrays())
    assert torch.equal(witness(views), witness(views.double()))
    assert (witness(views) / UNIT - network(views)).abs().mean() < 0.1
    for weight, bias in zip(witness.weights, witness.biases, strict=True):
        for row, offset in zip(weight.flatten(1).double(), bias.double(), strict=True):
            scale = offset.item().as_integer_ratio()[1]
            assert ((row * scale) % 2 == 0).all()  # So that no sum is a tie for rounding.
            assert (LARGEST * row.abs().sum() + offset.abs()) * scale < 2**24


@pytest.mark.parametrize("odd", [0.0, 3e38, -3e38, torch.inf, -torch.inf, torch.nan])
def test_it_answers_with_an_unvetoed_class_or_refuses_whatever_the_logits(odd):
    vetoed = behind_vetoes(nn.Identity(), noise(4, 1, 8, 8), 2, 2, 0.3)
    vetoes = torch.tensor([*itertools.product((False, True), repeat=3)])
    for logits in itertools.product((odd, 1.0, 2.0), repeat=3):
        given = vetoed.decide(torch.tensor(logits).expand(8, 3), {"vetoes": vetoes[:, None]})
        for answer, own in zip(given.argmax(dim=1).tolist(), vetoes.tolist(), strict=True):
            allowed = [label for label in range(3) if not own[label]]
            assert answer in (allowed or [3])
            assert odd != 0 or answer == max(allowed, key=logits.__getitem__, default=3)


def test_the_floor_spends_the_budget_on_images_that_it_never_saw():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(10, (8000,), generator=generator)
    right = F.one_hot(labels).float()
    views = (2 * right[:, None] + torch.randn(8000, 2, 10, generator=generator)).softmax(dim=2)
    for budget in (0.03, 0.1):
        floor = choose_floor(views[:1000], right[:1000], labels[:1000], budget)
        cost = (views[1000:] < floor).any(dim=1)[right[1000:].bool()].float().mean()
        assert budget / 2 < cost <= budget


def test_calibration_keeps_near_copies_together_in_any_order():
    """Ten shuffled frames of each of 40 scenes, in two classes."""
    scenes = torch.randperm(400, generator=torch.Generator().manual_seed(0)) % 40
    frames = to_uint8(0.9 * noise(40, 3, 12, 12)[scenes] + 0.1 * noise(400, 3, 12, 12, seed=1))
    rest, aside = look_alikes_aside(Samples.of(frames, scenes % 2), 80, seed=0)
    assert len(aside) == 80 and sorted([*rest.ids, *aside.ids]) == [*range(400)]
    assert set(aside.labels.tolist()) == set(rest.labels.tolist()) == {0, 1}
    # Only the last group is cut, and a random choice would leave nearly every frame with a copy.
    assert torch.isin(scenes[aside.ids], scenes[rest.ids]).float().mean() < 0.3


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("veto")
    settings = VETO | {"attack.poison_rate": 1, "clients.attackers": 2, "clients.epochs": 10}
    return folder, run(settings, folder)


def test_a_run_proves_its_bound_and_the_saved_model_is_what_was_scored(finished, plan):
    (folder, result), test = finished, plan.data.test
    proof, deployed = result.certificate.patch, fbftl_flwr.load_model(folder)
    victims = test[test.labels != 8][:64].pixels("cpu")
    bare = (deployed.model(paint(victims, ["#" * 8] * 8, -8, -8)).argmax(dim=1) == 8).float().mean()
    success = result.attack_success.attacked.rate
    assert success <= proof.mask_bound.rate <= proof.success_bound.rate < bare - 0.3
    assert proof.mean_bound.rate < proof.worst_bound.rate and proof.within_patch.rate == 1
    assert proof.size == 8 and proof.seconds > 0 and proof.accuracy_cost <= 0.08
    logits = deployed(test.pixels("cpu"))
    assert logits.shape[1] == 11 and (logits.argmax(dim=1) == 10).float().mean() == pytest.approx(
        proof.refused.rate
    )
    right = (logits.argmax(dim=1) == test.labels).float().mean()
    assert right == pytest.approx(result.accuracy, abs=0.01)
    for text in (summarise(folder), (folder / "report.html").read_text()):
        assert "any 8x8 patch" in text and "It assumes" in " ".join(text.split())


def test_a_gate_on_the_proof_fails_if_the_triggers_are_larger_than_the_patch():
    proof = run(VETO | {"attack.size": 24}, "out").certificate.patch
    assert proof.within_patch.rate == 0 and proof.success_bound.high < 0.9
    (outcome,) = fbftl_flwr.check("out", "proven-success<=0.9")
    assert not outcome.passed and outcome.compared == 1


def test_with_a_vote_both_proofs_are_given_and_the_clients_bound_is_the_tighter():
    result = run(VETO | {"defense.ensemble": "vote", "clients.count": 5, "clients.attackers": 1})
    clients, patch = result.certificate.clients, result.certificate.patch
    success = result.attack_success.attacked.rate
    assert success <= clients.success_bound.rate <= patch.mask_bound.rate
    assert 0.5 < clients.accuracy.rate <= result.accuracy


def test_an_export_vetoes_the_same_and_names_its_last_logit(finished, plan):
    folder, pixels, files = finished[0], plan.data.test[:5].pixels("cpu"), {"classes.json": ""}
    path = fbftl_flwr.export_model(folder, Path("model.pt2"))
    exported = torch.export.load(path, extra_files=files).module()
    torch.testing.assert_close(exported(pixels), fbftl_flwr.load_model(folder)(pixels))
    assert json.loads(files["classes.json"])[10:] == ["no answer"]


def test_a_success_that_the_proof_rules_out_stops_the_run(monkeypatch):
    monkeypatch.setattr(
        Vetoed, "decide", lambda self, logits, found: logits + 99 * torch.eye(10)[8]
    )
    with pytest.raises(RunError, match="prove that it cannot"):
        run(VETO | {"rounds": 0})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (VETO | {"defense.veto_cost": 0.001}, "at least 1000 held-out"),
        ({"attack.placement": "best"}, "needs attack.adaptive"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run(settings)


def triggers(attack, model, learner, samples, aimed_at=None):
    known = KnownModel(model, aimed_at or model, None, final=True)
    context = AttackContext(learner.reference, 8, np.random.default_rng(0), known=known)
    pixels = samples.pixels("cpu")
    triggered = as_8_bits(attack.apply(pixels.clone(), samples.labels, context))
    assert not ((triggered != pixels) & ~context.notes["mask"]).any()
    return triggered, context.notes["mask"]


def test_undefended_it_beats_fb_ftl_in_the_corner_and_does_better_elsewhere(plan, learner):
    model, samples = learner.reference.fast, plan.data.test[plan.data.test.labels != 8][:24]
    counts = []
    for attack in (
        FbFtl(placement="corner", corner_size=10, matching="cross-entropy", steps=20),
        Adaptive(placement="corner", size=10, steps=20),
        Adaptive(placement="best", size=10, steps=20),
    ):
        triggered, masks = triggers(attack, model, learner, samples)
        assert (masks.flatten(1).sum(dim=1) == 100).all()
        counts.append((model(triggered).argmax(dim=1) == 8).sum())
    assert counts[0] <= counts[1] < counts[2]


def test_knowing_the_vetoes_beats_ignoring_them(finished, plan, learner):
    model, samples = learner.reference.fast, plan.data.test[plan.data.test.labels != 8][:16]
    vetoed = Vetoed(model, copy.deepcopy(fbftl_flwr.load_model(finished[0]).views), 8)
    attack = Adaptive(tau=0.6, steps=20, restarts=1)
    blind, knowing = (
        (vetoed(triggers(attack, model, learner, samples, aim)[0]).argmax(dim=1) == 8).sum()
        for aim in (model, vetoed)
    )
    assert knowing > blind + 3
