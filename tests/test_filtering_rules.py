"""Centred clipping, DnC, SignGuard, AlignIns, DeepSight, FLARE and FLDetector, one by one."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from sklearn.cluster import MeanShift, estimate_bandwidth
from support.messages import RULES, PlainServer

from fbftl_flwr import aggregators as rules
from fbftl_flwr.aggregators import Layout, Updates, alignins, deepsight, flare, fldetector
from fbftl_flwr.aggregators.base import minimum_updates
from fbftl_flwr.aggregators.clustering import mean_shift, split_in_two
from fbftl_flwr.aggregators.dnc import outlier_scores
from fbftl_flwr.aggregators.matrix import Differences, Layer
from fbftl_flwr.disk.hashing import digest_arrays

norm = np.linalg.norm


def step(rule, rows, **changes):
    return rule.aggregate(replace(Updates.of(rows), **changes))


def clipped(rows, bound):
    return np.mean([row * min(1, bound / norm(row)) for row in rows], axis=0)


def federate(rule, rounds, send):
    """`send(model, round)` gives the senders and their rows. Yields what the rule got and gave."""
    model, state = None, {}
    for number in range(1, rounds + 1):
        senders, rows = send(model, number)
        updates = replace(Updates.of(rows, seed=number), senders=senders, round=number, state=state)
        updates.model = updates.model if model is None else {"weights": model}
        combined = rule.aggregate(updates)
        yield updates, combined
        model, state = updates.model["weights"] + combined.update, combined.state


@pytest.mark.parametrize("name", RULES)
def test_few_equal_zero_or_huge_updates_round_after_round(name):
    """Each round is also played twice, as an attacker's probe would, and must leave no trace."""
    rule, rng = RULES[name], np.random.default_rng(0)
    for count in sorted({max(minimum_updates(rule), few) for few in (1, 2, 3, 5)}):

        def send(model, number, count=count):
            rows = rng.normal(size=(count, 6)).astype(np.float32)
            rows[0] *= 1e17 if number in (4, 6) else 1
            return range(count), {1: 0 * rows, 2: 0 * rows, 3: 0 * rows + 1}.get(number, rows)

        returned = digest_arrays({})
        for updates, combined in federate(rule, 7, send):
            assert np.isfinite(combined.update).all()
            assert combined.shares.sum() == pytest.approx(1) or not combined.shares.any()
            again = rule.aggregate(replace(updates, rng=np.random.default_rng(updates.round)))
            assert digest_arrays(updates.state) == returned
            np.testing.assert_array_equal(again.update, combined.update)
            assert digest_arrays(again.state) == (returned := digest_arrays(combined.state))


def test_centred_clipping_starts_from_its_last_step():
    first = step(rules.CenteredClip(), [[1], [2], [-8]])  # The radius is 2.
    assert first.update == pytest.approx(1 / 3)
    # From 10 the distances are 1, 2 and 10, and the moves 1, 2 and -2.
    second = step(rules.CenteredClip(), [[11], [12], [0]], state={"centre": np.array([10.0])})
    assert second.update == second.state["centre"] == pytest.approx(10 + 1 / 3)
    np.testing.assert_allclose(second.shares, np.array([5, 5, 1]) / 11)


def test_centred_clipping_against_a_slow_version():
    *rows, centre = np.random.default_rng(0).standard_t(3, (10, 30))
    found = step(rules.CenteredClip(iterations=3), rows, state={"centre": centre})
    for _ in range(3):
        centre = centre + clipped(rows - centre, np.median(norm(rows - centre, axis=1)))
    np.testing.assert_allclose(found.update, centre)


def test_dnc_on_paper():
    line = np.array([[0.0], [1], [2], [10]])
    scores = outlier_scores(Differences.of(line))
    np.testing.assert_allclose(scores, [10.5625, 5.0625, 1.5625, 45.5625])
    assert step(rules.Dnc(1), line).update == pytest.approx(1)


@pytest.mark.parametrize("coordinates", [None, 3, 20])
def test_dnc_against_a_slow_version(coordinates):
    rows = np.random.default_rng(1).standard_t(3, (12, 50))
    seen = rows[:, np.random.default_rng(0).choice(50, coordinates or 50, replace=False)]
    seen = seen - seen.mean(axis=0)
    kept = np.argsort((seen @ np.linalg.svd(seen)[2][0]) ** 2)[:9]
    layers = [Layer(np.zeros(part.shape[1]), list(part)) for part in np.hsplit(rows, [7, 30])]
    found = step(rules.Dnc(3, coordinates), rows, differences=Differences(layers))
    np.testing.assert_allclose(found.update, rows[kept].mean(axis=0))


def test_dnc_drops_colluders_that_krum_prefers():
    rows = np.random.default_rng(0).normal(size=(20, 500))
    rows[:4] = rows[4:].mean(axis=0) - 0.9 * rows[4:].std(axis=0)
    assert step(rules.Krum(4), rows).shares[:4].sum() == 1
    assert not step(rules.Dnc(4), rows).shares[:4].any()


def test_dnc_misses_a_huge_value_only_if_it_samples():
    rows = np.random.default_rng(0).normal(size=(9, 500))
    rows[0], rows[0, 7] = 0, 1e9
    assert abs(step(rules.Dnc(1), rows).update[7]) < 1
    assert step(rules.Dnc(1, coordinates=20), rows).update[7] > 1e8


def test_signguard_on_paper():
    # The median norm is that of 2: 0.1 is too short, 7 too long, and the 4 is clipped.
    values = np.array([0.1, 1, 2, 4, 7, -2, -2])
    combined = step(rules.SignGuard(), np.outer(values, np.ones(20)))
    np.testing.assert_allclose(combined.update, (1 + 2 + 2) / 3)
    np.testing.assert_allclose(combined.shares, [0, 0.4, 0.4, 0.2, 0, 0, 0])


@pytest.mark.parametrize("seed", range(6))
def test_mean_shift_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    points = rng.standard_t(2, (8 + 3 * seed, 3)) + 6 * rng.integers(2, size=(8 + 3 * seed, 1))
    slow = MeanShift(bandwidth=estimate_bandwidth(points, quantile=0.5), cluster_all=False)
    np.testing.assert_array_equal(mean_shift(points), slow.fit_predict(points))


def test_signguard_drops_a_shift_of_ordinary_length():
    rows = np.random.default_rng(0).normal(size=(20, 5000))
    rows[:4] = rows[4:].mean(axis=0) - rows[4:].std(axis=0)
    shares = step(rules.SignGuard(), rows).shares
    assert not shares[:4].any()
    assert np.count_nonzero(shares) > 8


def test_alignins_on_paper():
    np.testing.assert_allclose(alignins.deviations(np.array([0, 0, 0, 1])), [0, 0, 0, 4 / 3**0.5])
    # The -9 is opposed in both measures. The median of the others is 2, where that of all is 4.
    combined = step(rules.AlignIns(), [[1], [2], [6], [-9]], model={"weights": np.ones(1)})
    assert combined.update == pytest.approx((1 + 2 + 2) / 3)


@pytest.mark.parametrize("seed", range(3))
def test_alignins_against_a_slow_version(seed):
    *rows, start = np.random.default_rng(seed).standard_t(3, (21, 200))
    majority = np.sign(np.sign(rows).sum(axis=0))
    cosines = [row @ start / norm(row) / norm(start) for row in rows]
    signs = [(np.sign(row) == majority)[np.argsort(-abs(row))[:60]].mean() for row in rows]
    near = [abs(own - np.median(own)) < np.std(own) for own in (cosines, signs)]
    kept = np.array(rows)[near[0] & near[1]]
    found = step(rules.AlignIns(), rows, model={"weights": start})
    np.testing.assert_allclose(found.update, clipped(kept, np.median(norm(kept, axis=1))))


def test_alignins_does_not_let_a_lone_admitted_reply_set_the_bound():
    rows = [[1, 0], [1e9, 1e9], [1e-3, 1]]  # The middle one has the median cosine.
    combined = step(rules.AlignIns(radius=0.5), rows, model={"weights": np.array([1.0, 0])})
    assert list(combined.shares) == [0, 1, 0]
    assert norm(combined.update) == pytest.approx(1)


def test_deepsight_on_paper():
    energies = deepsight.normalised_energies(np.array([[3, 1, 0], [2, 2, 1]]))
    np.testing.assert_allclose(energies, [[0.9, 0.1, 0], [4 / 9, 4 / 9, 1 / 9]])
    assert list(deepsight.threshold_exceedings(energies)) == [1, 2]
    ratios = deepsight.probability_ratios(np.log([[3.0, 1]] * 3), np.zeros((3, 2)))
    np.testing.assert_allclose(ratios, [[1.5, 0.5]] * 3, rtol=1e-6)


def test_deepsight_finds_the_output_layer_wherever_it_lies():
    layout = Layout({"out.weight": (3, 2), "out.bias": (3,), "in.weight": (2, 2), "in.bias": (2,)})
    updates = replace(Updates.of([[0, -1, *range(2, 15)]]), layout=layout)
    moved, biases = deepsight.output_layer(updates, 3)
    assert moved.tolist() == [[0 + 1 + 6, 2 + 3 + 7, 4 + 5 + 8]]
    assert biases.tolist() == [[6, 7, 8]]


def test_deepsight_drops_a_suspects_whole_cluster_and_clips_the_rest():
    rng = np.random.default_rng(0)
    rows = np.resize([1.0, -1], 10) + rng.normal(0, 0.02, (12, 10))
    # The median client moves all 10 outputs. The first three move 5, and the fourth moves 6.
    rows[:4] = [-1, 1, -1, 1, -1, 0.31, 0, 0, 0, 0]
    rows[3, 5] = 0.32
    rows[:4, 6:] += 0.003 * np.eye(4)
    energies = deepsight.normalised_energies(np.abs(rows))
    assert list(deepsight.threshold_exceedings(energies)[:5]) == [5, 5, 5, 6, 10]
    found = step(rules.DeepSight(), rows, context=PlainServer())
    np.testing.assert_allclose(found.update, clipped(rows[4:], np.median(norm(rows, axis=1))))


def test_flare_on_paper():
    # Each votes for its nearest: 0 and 1 for each other, -1.5 for 0, and -4 for -1.5.
    rows = np.array([[0], [1], [-1.5], [-4]])
    combined = step(rules.Flare(), rows / 4, context=PlainServer())
    np.testing.assert_allclose(combined.shares, [0.534, 0.197, 0.197, 0.072], atol=1e-3)
    np.testing.assert_allclose(combined.update, combined.shares @ rows / 4)
    np.testing.assert_allclose(flare.votes_received(np.zeros((6, 6))), 2)


def test_flare_against_a_slow_version():
    activations = np.random.default_rng(0).normal(size=(9, 5, 4))

    def kernel(first, second):
        return np.mean([np.exp(-(norm(x - y) ** 2) / 4) for x in first for y in second])

    slow = [
        [kernel(a, a) + kernel(b, b) - 2 * kernel(a, b) for a in activations] for b in activations
    ]
    np.testing.assert_allclose(flare.discrepancies(activations), slow, atol=1e-12)
    votes = np.bincount(np.argsort(slow)[:, 1:4].ravel(), minlength=9)
    np.testing.assert_allclose(flare.votes_received(np.array(slow)), votes)


def test_the_hessian_product_is_that_of_plain_bfgs():
    # On a line, it is the last slope: the update fell by 6 when the model moved by 2.
    on_a_line = fldetector.hessian_product(*np.array([[[2.0]], [[-6.0]]]), np.array([5.0]))
    assert on_a_line == pytest.approx(-15)
    rng = np.random.default_rng(0)
    moves, move = rng.normal(size=(4, 12)), rng.normal(size=12)
    changes = -moves * rng.uniform(1, 3, 12)
    hessian = np.eye(12) * (changes[-1] @ moves[-1]) / (moves[-1] @ moves[-1])
    for s, y in zip(moves, changes, strict=True):
        hessian += np.outer(y, y) / (y @ s) - np.outer(hessian @ s, hessian @ s) / (s @ hessian @ s)
    np.testing.assert_allclose(fldetector.hessian_product(moves, changes, move), hessian @ move)


def test_the_split_in_two_is_the_best_of_all():
    assert split_in_two(np.array([10.0, 0, 2, 12])) == pytest.approx((4, 10))
    values = np.random.default_rng(0).normal(size=8)
    parts = [list(part) for size in range(1, 5) for part in combinations(range(8), size)]
    left = [len(p) * values[p].var() + (8 - len(p)) * np.delete(values, p).var() for p in parts]
    assert split_in_two(values)[0] == pytest.approx(min(left))


def test_the_gap_statistic_seldom_splits_one_cluster():
    rng = np.random.default_rng(0)
    assert sum(fldetector.upper_cluster(rng.normal(size=20), rng).any() for _ in range(100)) < 10
    assert list(fldetector.upper_cluster(np.array([1, 1.1, 5, 0.9, 5.1]), rng)) == [0, 0, 1, 0, 1]


@pytest.mark.parametrize("erratic", [4, 12])
def test_fldetector_follows_senders_and_leaves_out_an_erratic_minority(erratic):
    """Clients descend their own quadratic losses, and reply in a new order each round."""
    rng = np.random.default_rng(0)
    optima, curvature = rng.normal(3, 1, (20, 40)), rng.uniform(0.05, 0.2, 40)

    def send(model, number):
        rows = curvature * (optima - (0 if model is None else model))
        rows[:erratic] += rng.normal(0, 0.1, (erratic, 40))
        order = rng.permutation(20)
        return list(order), rows[order]

    for number, (updates, combined) in enumerate(federate(rules.FLDetector(4), 12, send), 1):
        kept = np.array(updates.senders) >= (4 if erratic == 4 and number >= 5 else 0)
        np.testing.assert_allclose(combined.update, np.median(updates.matrix[kept], axis=0))
        assert not combined.shares[~kept].any()
    assert len(combined.state) == 2 + 2 * 4 + 2 * 20


def test_fldetector_says_when_clients_do_not_return():
    def send(model, number):
        return range(5 * number, 5 * number + 5), np.random.default_rng(number).normal(size=(5, 9))

    assert all("too few" in own.note for _, own in federate(rules.FLDetector(), 8, send))
