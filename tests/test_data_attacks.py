"""Triggers that cover the whole image, and attacks with no trigger."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.scenarios import run

from fbftl_flwr import RunError
from fbftl_flwr.attacks import AttackContext, Backdoor, Blended, Iba, LabelFlip, Mislabelling
from fbftl_flwr.attacks.base import LabelContext
from fbftl_flwr.attacks.iba import WIDTH, generate
from fbftl_flwr.clients import MaliciousClient
from fbftl_flwr.clients.base import Task
from fbftl_flwr.images.samples import Samples

NEXT_CLASS = """
class Next:
    def __init__(self, wrap=True):
        self.wrap = wrap

    def relabel(self, labels, context):
        return (labels + 1) % context.classes if self.wrap else labels + 1
"""


def applied(attack, pixels, seed=0, patch=None):
    context = AttackContext(None, 0, np.random.default_rng(seed), patch=patch)
    return attack.apply(pixels, torch.ones(len(pixels)), context)


def test_blending_mixes_one_pattern_into_every_pixel():
    black = torch.zeros(2, 3, 32, 32)
    pattern = applied(Blended(1), black)
    assert pattern.std() == pytest.approx(12**-0.5, abs=0.01)  # Uniform on 0 to 1.
    assert torch.equal(pattern[0], pattern[1])
    torch.testing.assert_close(applied(Blended(0.2), black + 0.5, seed=1), 0.4 + 0.2 * pattern)
    assert torch.equal(applied(Blended(1), torch.zeros(2, 3, 64, 64))[..., ::2, ::2], pattern)


def test_iba_adds_its_bound_times_the_generators_output():
    # One weight in the first layer copies pixel (0, 0) of a 2x2 image to one of 16 maps, which
    # normalises to sqrt(15). The last layer sends that to the top row, times 0.1 and -1.
    down, last = torch.zeros(WIDTH, 1, 3, 3), torch.zeros(2 * WIDTH, 1, 4, 4)
    down[0, 0, 1, 1], last[0, 0, 1, 1], last[0, 0, 1, 2] = 1, 0.1, -1
    weights = torch.cat([down.flatten(), torch.zeros(2 * WIDTH**2 * (9 + 16)), last.flatten()])
    pixels = torch.tensor([[[[0.9, 0.1], [0.5, 0.5]]]])
    expected = torch.tensor([[[[0.9 + 0.2 * 0.3690, 0], [0.5, 0.5]]]])  # tanh(0.3873) = 0.3690
    torch.testing.assert_close(
        applied(Iba(0.2), pixels, patch=weights), expected, atol=1e-4, rtol=0
    )
    assert generate(torch.zeros(1, 1, 9, 9), weights).shape == (1, 1, 9, 9)


def test_iba_learns_a_change_for_each_image_within_its_bound(plan, learner):
    backdoor, test = Backdoor(Iba(0.2, steps=30), 8), plan.data.test
    victims = test[backdoor.victims(test)[:64]]
    context = AttackContext(learner.reference, 8, np.random.default_rng(0))
    weights = backdoor.attack.adapt(learner, learner.pretrained, plan.data.client(0), context)
    before, after = (
        backdoor.trigger(victims, learner.reference, 0, patch=patch).images
        for patch in (None, weights)
    )
    first, second = (
        learner.reference.logits(Samples.of(images, victims.labels)).log_softmax(1)[:, 8].mean()
        for images in (before, after)
    )
    assert second > first + 1
    changes = after.int() - victims.images.int()
    assert changes.abs().max() == 51
    assert (changes != 0).float().mean() > 0.5
    assert not torch.equal(changes[0], changes[1])


@pytest.mark.parametrize(("source", "expected"), [(None, [4, 3, 2, 1, 0]), (3, [0, 1, 2, 1, 4])])
def test_label_flipping_on_five_classes(source, expected):
    assert (
        LabelFlip().relabel(torch.arange(5), LabelContext(5, 1, source, None)).tolist() == expected
    )


def test_the_trainer_receives_flipped_labels_on_untouched_images(plan, learner):
    clean = plan.data.client(0)
    client = MaliciousClient(clean, learner, Mislabelling(LabelFlip(), poison_rate=0.25))
    flipped = client.training_set(Task(learner.pretrained, 1))
    poisoned = flipped.samples.edited
    assert poisoned.sum() == round(0.25 * len(clean))
    assert torch.equal(
        flipped.examples.labels, torch.where(poisoned, 9 - clean.labels, clean.labels)
    )
    assert torch.equal(flipped.samples.images, clean.images)
    behaving = client.training_set(Task(learner.pretrained, 1, behave=True))
    assert torch.equal(behaving.examples.labels, clean.labels)
    without_source = Mislabelling(LabelFlip(), 0, 3).poison(clean[clean.labels != 3], 10, 0)
    assert not without_source.edited.any()


@pytest.mark.parametrize("name", ["label-flip", "next_class.py:Next"])
def test_an_attack_on_labels_costs_accuracy_and_counts_as_poison(name):
    Path("next_class.py").write_text(NEXT_CLASS)
    settings = {"attack.name": name, "attack.poison_rate": 1, "clients.attackers": 2}
    result = run(settings | {"defense.filter": "confidence", "clients.epochs": 3})
    assert result.attack_success is None
    assert (result.verdict.kind, result.attack_complete) == ("accuracy-attack", True)
    assert result.effects.accuracy.high < -0.2
    assert result.filter.attacked_clients.confusion.clean_kept == 0
    assert result.filter.attacked_clients.confusion.poisoned_kept > 400


def test_a_label_that_is_no_class_is_refused(plan):
    scope = {}
    exec(NEXT_CLASS, scope)
    with pytest.raises(RunError, match=r"Next\.relabel must return a class, 0 to 9"):
        Mislabelling(scope["Next"](wrap=False)).poison(plan.data.client(0), 10, 0)
