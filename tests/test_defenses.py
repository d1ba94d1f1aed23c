import numpy as np
import pytest
import torch
from support.scenarios import POSTER, own, run
from torch.utils.data import TensorDataset

from fbftl_flwr import RunError
from fbftl_flwr.defenses import ConfidenceFilter, kdk
from fbftl_flwr.evaluation.rates import detection, wilson
from fbftl_flwr.store.result import Confusion

PROBABILITIES = torch.tensor([[0.9, 0.1], [0.39, 0.61], [0.41, 0.59]])


def test_only_a_confident_contradiction_is_dropped():
    kept = ConfidenceFilter().agrees(PROBABILITIES.log(), torch.zeros(3, dtype=torch.long))
    assert kept.tolist() == [True, False, True]


def test_the_filter_works_on_any_data_set_and_leaves_the_model_alone():
    model = torch.nn.BatchNorm1d(2)
    pairs = TensorDataset(PROBABILITIES.log(), torch.zeros(3, dtype=torch.long))
    assert ConfidenceFilter().subset(pairs, model).indices == [0, 2]
    dicts = [{"img": image, "label": int(label)} for image, label in pairs]
    assert ConfidenceFilter().subset(dicts, model, keys=("img", "label")).indices == [0, 2]
    assert model.training
    assert not model.running_mean.any()


def test_the_posters_table_follows_from_its_matrix():
    counts = Confusion(poisoned_dropped=2394, poisoned_kept=6, clean_dropped=1905, clean_kept=55695)
    scores = detection([counts])
    measured = (scores.accuracy, scores.precision, scores.recall, scores.f1)
    assert measured == pytest.approx((0.9682, 0.5569, 0.9975, 0.7147), abs=1e-4)


def test_wilson_intervals():
    assert (wilson(81, 263).low, wilson(81, 263).high) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert (wilson(0, 20).low, wilson(0, 20).high) == pytest.approx((0, 0.1611), abs=1e-4)


def test_rg_fedavg_stops_a_data_poisoner_but_not_an_attacker_who_owns_the_client():
    undefended = run(POSTER)
    filtered = run(POSTER | {"defense.filter": "confidence"})
    evaded = run(POSTER | {"defense.filter": "confidence", "attack.owns": "client"})
    assert filtered.attack_success.attacked.high < undefended.attack_success.attacked.low
    assert filtered.filter.recall > 0.9
    assert sum(filtered.filter.confusion.model_dump().values()) == 719
    assert sum(filtered.filter.attacked_clients.confusion.model_dump().values()) == 480
    assert evaded.filter.recall == 0
    assert evaded.attack_success.attacked.low > filtered.attack_success.attacked.high


def test_an_emptied_federation_fails_with_the_cause():
    with pytest.raises(RunError, match="3 had no examples"):
        run({"defense.filter": own("KeepNothing")})


def test_kdk_labels_sum_to_one_even_when_the_teacher_is_wrong():
    logits = torch.tensor([[4.0, 3, 2, 1], [4.0, 3, 2, 1]])
    targets = kdk.soft_labels(logits, torch.tensor([0, 3]), k=3, epsilon=0.4)
    np.testing.assert_allclose(targets, [[0.6, 0.2, 0.2, 0], [0.2, 0.2, 0, 0.6]], atol=1e-7)


@pytest.mark.parametrize(
    ("name", "classes", "expected"),
    [("cifar10", 10, (3, 0.45)), ("svhn", 10, (3, 0.3)), ("", 43, (5, 0.6)), ("", 2, (2, 0.45))],
)
def test_kdk_defaults(name, classes, expected):
    assert kdk.default_parameters(name, classes) == expected


def test_kdk_makes_the_pretrained_model_less_sure(plan):
    from fbftl_flwr import load_scenario
    from fbftl_flwr.assembly.plan import make_plan

    blurred = make_plan(load_scenario(plan.scenario, {"defense.pretraining": "kdk"}))
    pixels = plan.data.test.pixels("cpu")
    plain, soft = (p.pretrainer.model()(pixels).softmax(1).max(1) for p in (plan, blurred))
    assert soft.values.mean() < 0.65 < 0.9 < plain.values.mean()
    assert (soft.indices == plan.data.test.labels).float().mean() > 0.9
