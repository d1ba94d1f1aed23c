import numpy as np
import pytest
from scipy.stats import binomtest

from fbftl_flwr.evaluation.differences import Pairs, across_seeds, paired, sign_test, unpaired
from fbftl_flwr.evaluation.rates import wilson


def flips(gained, lost, n, first_id=0):
    place = np.arange(n)
    return Pairs(place + first_id, place < gained, (place >= gained) & (place < gained + lost))


@pytest.mark.parametrize(("gained", "lost"), [(16, 0), (1, 1), (3, 9), (5100, 4900)])
def test_the_test_is_the_exact_one(gained, lost):
    assert sign_test(gained, lost) == pytest.approx(binomtest(gained, gained + lost).pvalue)


def test_sixteen_flips_one_way_are_clear_although_the_rates_intervals_overlap():
    twin = np.arange(320) < 100
    difference = paired(Pairs(np.arange(320), np.arange(320) < 116, twin))
    assert (difference.gained, difference.lost, difference.value) == (16, 0, 0.05)
    assert difference.p == pytest.approx(2 / 2**16)
    assert difference.low > 0 > unpaired(wilson(116, 320), wilson(100, 320)).low


def test_no_change_has_an_open_interval():
    difference = paired(flips(0, 0, 100))
    assert (difference.p, difference.low < 0 < difference.high) == (1, True)


def draw(rng, gain, loss, n):
    chance = rng.random(n)
    return Pairs(np.arange(n), chance < gain, chance > 1 - loss)


@pytest.mark.parametrize(("gain", "loss", "n"), [(0.02, 0, 300), (0.1, 0.1, 50), (0.6, 0.05, 100)])
def test_the_interval_covers_the_true_difference(gain, loss, n):
    rng = np.random.default_rng(0)
    found = [paired(draw(rng, gain, loss, n)) for _ in range(1000)]
    assert 0.93 < np.mean([each.low <= gain - loss <= each.high for each in found]) < 0.998


@pytest.mark.parametrize("spread", [0, 0.1])
def test_the_interval_across_seeds_covers_it_when_they_share_their_images(spread):
    rng, covered = np.random.default_rng(0), []
    for _ in range(500):
        ease, none = rng.random(200), np.zeros(200, bool)
        pairs = [Pairs(np.arange(200), ease < rng.normal(0.3, spread), none) for _ in range(3)]
        mean = across_seeds(list(map(paired, pairs)), pairs)
        covered.append(mean.low <= 0.3 <= mean.high)
    assert np.mean(covered) > 0.93


def test_seeds_add_evidence_only_with_new_images():
    same, new = ([flips(3, 0, 300, first_id=step * n) for n in range(5)] for step in (0, 300))
    assert across_seeds(list(map(paired, same)), same).low < 0
    assert across_seeds(list(map(paired, new)), new).low > 0
