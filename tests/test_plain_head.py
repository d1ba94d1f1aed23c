import copy
from functools import partial

import numpy as np
import pytest
import torch
from support.scenarios import run
from torch import nn

from fbftl_flwr.engines import local
from fbftl_flwr.models.transfer import mlp
from fbftl_flwr.runtime.compute import seeded_torch
from fbftl_flwr.training import together
from fbftl_flwr.training.learner import Learner, LocalSettings
from fbftl_flwr.training.plain_head import is_plain, logits_of
from fbftl_flwr.training.together import run_together

SETTINGS = [
    LocalSettings(batch_size=32),
    LocalSettings(epochs=2, batch_size=7, learning_rate=0.02, momentum=0.9, decay=0.01, coral=0.5),
    LocalSettings(batch_size=2, learning_rate=0.01, coral=0.5),
]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("own_data", [False, True])
def test_alone_and_stacked_heads_train_as_autograd_does(plan, learner, settings, own_data):
    fast = Learner(learner.reference, settings, frozen=True)
    fast.public_covariance = 3 * torch.eye(10) if own_data else None
    slow = copy.copy(fast)
    slow._plain = False
    start = fast.pretrained
    masks = [(torch.tensor(own) > 0).float() for own in start.values()]

    def train(learner, count):
        samples = plan.data.private[count : 2 * count]
        # Wrong labels make gradients long enough to be clipped.
        examples = learner.examples(samples.with_edits(torch.arange(1), samples[:1].images, 3))
        rng = np.random.default_rng(count)
        return learner.train(start, examples, rng, masks=masks if count == 9 else ())

    counts = 1, 9, 64, 21
    stacked = run_together([partial(train, fast, count) for count in counts])
    for count, from_stack in zip(counts, stacked, strict=True):
        expected, alone = train(slow, count), train(fast, count)
        for name, before in start.items():
            step = expected[name] - before
            for found in (alone, from_stack):
                assert np.linalg.norm(found[name] - expected[name]) < 1e-3 * np.linalg.norm(step)


@pytest.mark.parametrize("count", [0, 5, 2100])
def test_a_plain_heads_logits_are_its_modules(count):
    with seeded_torch(0):
        head, features = mlp([96, 64, 32, 10]), torch.randn(count, 96)
    torch.testing.assert_close(logits_of(head, features), head(features))


def test_only_linear_layers_and_relus_are_plain():
    with seeded_torch(0):
        layer, hooked = nn.Linear(2, 2), nn.Linear(2, 2)
        hooked.register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
        assert is_plain(nn.Sequential(layer))
        assert is_plain(nn.Sequential(layer, nn.ReLU(), nn.Linear(2, 2)))
        for layers in (
            [layer, nn.ReLU()],
            [layer, nn.Tanh(), nn.Linear(2, 2)],
            [layer, nn.ReLU(), layer],
            [nn.Linear(2, 2, bias=False)],
            [hooked],
        ):
            assert not is_plain(nn.Sequential(*layers))

    class Doubling(nn.Sequential):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    assert not is_plain(Doubling(layer))


def test_a_round_trains_one_stack_and_gives_the_same_scores(monkeypatch):
    settings = {"attack.name": "square", "attack.scale": 2, "rounds": 2, "clients.count": 5}
    settings |= {"data.partition": "dirichlet", "clients.attackers": 1}
    expected, sizes, train = run(settings), [], together.train_stacked
    monkeypatch.setattr(local, "_SharingGrid", local._BatchingGrid)
    monkeypatch.setattr(together, "train_stacked", lambda j: sizes.append(len(j)) or train(j))
    found = run(settings)
    assert set(sizes) == {5}
    assert (found.accuracies, found.attack_success) == (
        expected.accuracies,
        expected.attack_success,
    )


def test_a_failure_in_the_stack_reaches_every_client(plan, learner, monkeypatch):
    def train():
        with pytest.raises(ZeroDivisionError):
            examples = learner.examples(plan.data.private[:4])
            learner.train(learner.pretrained, examples, np.random.default_rng(0))
        return "told"

    monkeypatch.setattr(together, "train_stacked", lambda jobs: 1 / 0)
    assert run_together([train, str, train]) == ["told", "", "told"]
