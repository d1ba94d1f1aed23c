"""Heads from class statistics."""

import numpy as np
import pytest
import timm.layers
import torch
from support.scenarios import run

import fbftl_flwr
from fbftl_flwr.server_app.statistics import StatisticsCombiner
from fbftl_flwr.training.closed_form import _pooled, fit_layer, is_affine, statistics_of
from fbftl_flwr.training.server_context import ServerContext
from fbftl_flwr.wire.combine import Reply
from fbftl_flwr.wire.records import to_record


@pytest.fixture(scope="module")
def summed_up(plan, learner):
    def of(samples):
        features = learner.reference.features(samples)
        return statistics_of(learner.reference.model, features, samples.labels), len(samples)

    return of


def test_clients_statistics_add_up_to_those_of_all_their_samples(plan, learner, summed_up):
    samples = plan.data.private
    parts = [
        samples[samples.labels < 3],
        samples[samples.labels >= 3][:1],
        samples[samples.labels >= 3][1:],
    ]
    counts, means, covariance = _pooled(list(map(summed_up, parts)))
    hidden = learner.reference.model.head[0](learner.reference.features(samples)).relu().double()
    each = [hidden[samples.labels == label] for label in range(10)]
    assert counts.tolist() == pytest.approx(list(map(len, each)), abs=1e-3)
    assert torch.allclose(means, torch.stack([own.mean(dim=0) for own in each]), atol=1e-4)
    scatter = sum(own.T.cov(correction=0) * len(own) for own in each)
    assert torch.allclose(covariance, scatter / len(samples), atol=1e-4)


def test_a_class_of_which_nobody_has_a_sample_is_never_the_answer(plan, learner, summed_up):
    private, test = plan.data.private, plan.data.test
    weight, bias = fit_layer([summed_up(private[private.labels != 4])])
    hidden = learner.reference.model.head[0](learner.reference.features(test)).relu()
    answers = (hidden @ weight.T + bias).argmax(dim=1)
    assert 4 not in answers
    assert (answers == test.labels)[test.labels != 4].float().mean() > 0.95


@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        ("shares", lambda own: 2 * own, "do not sum to 1"),
        ("shares", lambda own: own + np.array([1, -1] + [0] * 8), "negative"),
        ("covariance", np.negative, "negative variance"),
        ("covariance", lambda own: 2 * np.diag(np.diag(own)) - own, "negative variance"),
        ("covariance", np.triu, "not symmetric"),
        ("means", lambda own: own * np.nan, "non-finite"),
        ("means", lambda own: own[:3], "wrong shape"),
    ],
)
def test_statistics_that_no_data_could_have_are_left_out(
    plan, learner, summed_up, name, spoil, reason
):
    def combined(*sent):
        combiner = StatisticsCombiner(ServerContext(learner, plan.data.public, None), [])
        encoded = [{key: own.data for key, own in to_record(each).items()} for each in sent]
        replies = [Reply(client, arrays, 50) for client, arrays in enumerate(encoded)]
        return combiner.combine(1, learner.pretrained, range(len(sent)), replies), combiner.history[
            0
        ]

    good, _ = summed_up(plan.data.client(0))
    head, record = combined(good, good | {name: spoil(good[name])})
    assert list(record.rejected) == [1]
    assert reason in record.rejected[1]
    assert all(map(np.array_equal, head.values(), combined(good)[0].values()))


def test_a_subclass_of_a_linear_layer_is_replaced_only_if_it_computes_the_same():
    class Cosine(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(torch.nn.functional.normalize(inputs))

    assert is_affine(timm.layers.Linear(4, 3))
    assert not is_affine(Cosine(4, 3))
    assert not is_affine(torch.nn.Linear(4, 3, bias=False))


def test_one_round_gives_the_final_head_and_poison_reaches_it():
    settings = {
        "clients.training": "closed-form",
        "attack.name": "pattern",
        "attack.poison_rate": 1,
    }
    once = run(settings | {"rounds": 1, "attack.scale": 10}, "out")
    twice = run(settings | {"attack.scale": 10, "clients.learning_rate": 1})
    assert twice.model_digest == once.model_digest
    assert twice.ignored_settings == ["clients.learning_rate", "attack.steps"]
    assert once.accuracies.no_attackers.rate > 0.95
    assert once.aggregation.attackers_share == pytest.approx(10 / 12, abs=0.01)
    assert once.accuracy < 0.9 or once.attack_success.attacked.rate > 0.2
    assert once.certificate is None
    assert "head.2.weight" in fbftl_flwr.load_weights("out")
