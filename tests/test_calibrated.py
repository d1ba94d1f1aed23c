import numpy as np
import pytest
from support.scenarios import ERASE, POSTER, run

from fbftl_flwr import load_scenario
from fbftl_flwr.assembly.plan import make_plan
from fbftl_flwr.defenses.calibrated import mostly_poison, suspect_labels

CALIBRATED = {"defense.filter": "calibrated", "attack.owns": "data"}
CALIBRATED |= {"defense.detector_steps": ERASE["defense.detector_steps"]}

# A model that is right on 80% of each of 10 classes, and a detector that flags 2%.
RATES = np.column_stack([0.02 + 0.78 * np.eye(10), np.full(10, 0.02)])


def clean(rng, sizes):
    return rng.multinomial(sizes, RATES)


@pytest.mark.parametrize("alpha", [0.1, 0.5, 1000])
def test_clean_clients_are_seldom_suspected_whatever_their_mix_of_classes(alpha):
    rng = np.random.default_rng(0)
    suspected = [
        suspect_labels(
            clean(rng, rng.multinomial(2500, rng.dirichlet([alpha] * 10))), clean(rng, [100] * 10)
        ).any()
        for _ in range(100)
    ]
    assert sum(suspected) <= 3


def test_only_the_pair_in_excess_is_dropped():
    held_out, counts = (100 * RATES).round().astype(int), (300 * RATES).round().astype(int)
    counts[7, 5] += 200
    assert np.argwhere(mostly_poison(counts, held_out)).tolist() == [[7, 5]]


def test_an_all_to_one_attack_is_caught_though_no_one_pair_stands_out():
    held_out, counts = (100 * RATES).round().astype(int), (250 * RATES).round().astype(int)
    alone = counts.copy()
    alone[0, 1] += 25
    assert not suspect_labels(alone, held_out).any()
    counts[0, 1:10] += 25
    assert np.argwhere(mostly_poison(counts, held_out)).tolist() == [[0, n] for n in range(1, 10)]


def test_a_class_that_the_public_data_lacks_is_left_alone():
    held_out, counts = (100 * RATES).round().astype(int), (300 * RATES).round().astype(int)
    held_out[3], counts[3] = 0, 5000 * (np.arange(11) == 4)
    assert not mostly_poison(counts, held_out).any()


def test_the_calibration_images_are_public_and_never_trained_on(plan):
    data = make_plan(load_scenario(plan.scenario, CALIBRATED)).data
    assert len(data.calibration) == 144
    assert [*data.public.ids, *data.calibration.ids] == plan.data.public.ids.tolist()
    assert data.private.digest == plan.data.private.digest


@pytest.mark.parametrize("steps", [0, CALIBRATED["defense.detector_steps"]])
def test_it_stops_the_posters_attack_with_or_without_the_detector(steps):
    result = run(POSTER | CALIBRATED | {"defense.detector_steps": steps})
    assert min(result.filter.recall, result.filter.precision) > 0.9
    assert result.attack_success.attacked.high < run(POSTER).attack_success.attacked.low


def test_the_detector_catches_the_fb_ftl_samples_that_the_model_agrees_with():
    settings = CALIBRATED | {"attack.steps": 40}
    blind = run(settings | {"defense.detector_steps": 0})
    assert blind.filter.recall < 0.7 < 0.9 < run(settings).filter.recall


def test_it_leaves_skewed_honest_clients_their_data():
    result = run(CALIBRATED | {"attack.name": "none", "data.partition": "dirichlet"})
    assert result.filter.confusion.clean_dropped <= 3 < result.filter.confusion.clean_kept
