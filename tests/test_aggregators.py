import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from flwr.server.strategy import aggregate as flower
from support.messages import RULES

from fbftl_flwr import InputError
from fbftl_flwr import aggregators as rules
from fbftl_flwr.aggregators import Layout, Updates
from fbftl_flwr.aggregators.distances import distance_bounds
from fbftl_flwr.aggregators.flame import majority_cluster
from fbftl_flwr.aggregators.foolsgold import learning_rates
from fbftl_flwr.aggregators.linalg import weighted_sum
from fbftl_flwr.aggregators.matrix import Differences, Layer
from fbftl_flwr.aggregators.sorting import NETWORK_ROWS, sorted_columns
from fbftl_flwr.methods import stages
from fbftl_flwr.methods.catalogue import names

every_rule = pytest.mark.parametrize("name", RULES)
LINE = [[0.0], [1.0], [3.0], [7.0], [100.0]]


def step(rule, rows, counts=None):
    return rule.aggregate(Updates.of(rows, counts))


def test_the_suite_has_every_rule():
    assert RULES.keys() == set(names(stages.AGGREGATOR))


@every_rule
@pytest.mark.parametrize("seed", range(5))
def test_order_changes_nothing(name, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(0.3, 1, (rng.integers(7, 14), 20))
    counts, order = rng.integers(1, 9, len(rows)), rng.permutation(len(rows))
    first, second = step(RULES[name], rows, counts), step(RULES[name], rows[order], counts[order])
    np.testing.assert_allclose(second.update, first.update, atol=1e-9)
    np.testing.assert_allclose(second.shares, first.shares[order], atol=1e-9)


@every_rule
@pytest.mark.parametrize("seed", range(8))
def test_output_is_finite_for_anything_that_passes_the_checks(name, seed):
    rng = np.random.default_rng(seed)
    scales = rng.choice([0, 1e-40, 1e-20, 1, 1e17], (9, 1)) if seed else np.zeros((9, 1))
    rows = (rng.normal(size=(9, 30)) * scales).astype(np.float32)
    rows[: seed + 1] = rows[0]
    before = rows.copy()
    combined = step(RULES[name], rows)
    assert np.isfinite(combined.update).all()
    assert combined.shares.min() >= 0
    assert combined.shares.sum() == pytest.approx(1) or not combined.shares.any()
    np.testing.assert_array_equal(rows, before)


@every_rule
def test_a_round_takes_less_than_twice_the_replies_memory(name, monkeypatch):
    """The whole model is its last layer, on which several rules look closely."""
    monkeypatch.setattr("fbftl_flwr.aggregators.matrix.BLOCK_VALUES", 40_000)
    monkeypatch.setattr("fbftl_flwr.aggregators.matrix.LEAST_WIDTH", 2000)
    monkeypatch.setattr("fbftl_flwr.aggregators.linalg.SUMMED_VALUES", 60_000)
    monkeypatch.setattr("fbftl_flwr.runtime.cores.core_count", lambda: 2)
    rows, shape = np.random.default_rng(0).standard_normal((20, 50_000), np.float32), (10, 5000)
    updates = replace(Updates.of(rows), layout=Layout({"weights": shape}))
    for number in range(3):
        updates.model = {"weights": np.full(shape, number, np.float32)}
        if number == 2:
            tracemalloc.start()
        updates.state = RULES[name].aggregate(updates).state
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * rows.nbytes


@every_rule
def test_float32_agrees_with_float64(name):
    rows = np.random.default_rng(0).normal(1e-5, 1e-5, (10, 150_000)).astype(np.float32)
    narrow, wide = step(RULES[name], rows), step(RULES[name], rows.astype(np.float64))
    assert np.linalg.norm(narrow.update - wide.update) < 1e-3 * np.linalg.norm(wide.update)


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"mean"}))
def test_each_rule_blunts_an_attack_that_moves_the_mean(name):
    rng = np.random.default_rng(0)
    rows, backdoor = rng.normal(0, 1, (11, 400)), np.zeros(400)
    rows[:, :40] += 1
    backdoor[-100:] = 1
    colluders = 2 if name == "foolsgold" else 1
    rows[:colluders] = 60 * backdoor
    assert step(rules.Mean(), rows).update @ backdoor > 500
    trusting = rules.FLTrust(lambda arrays, updates: {"weights": rows[2:].mean(axis=0)})
    passed = step(trusting if name == "fltrust" else RULES[name], rows).update @ backdoor
    assert passed < (250 if name == "flare" else 50)  # FLARE gives nobody weight 0.


@pytest.mark.parametrize(
    ("rule", "rows", "update", "shares"),
    [
        (rules.Median(), LINE, 3, [0, 0, 1, 0, 0]),
        (rules.Median(), LINE[:4], 2, [0, 0.5, 0.5, 0]),
        (rules.TrimmedMean(1), LINE, 11 / 3, [0, 1 / 3, 1 / 3, 1 / 3, 0]),
        (rules.AroundMedian(1), LINE, 11 / 4, [0.25, 0.25, 0.25, 0.25, 0]),
        # Two neighbours: the scores are 10, 5, 13, 52 and 18,058.
        (rules.Krum(1), LINE, 1, [0, 1, 0, 0, 0]),
        (rules.MultiKrum(1, keep=2), LINE, 0.5, [0.5, 0.5, 0, 0, 0]),
        (rules.Clip(norm=2), [[1.0], [4.0]], 1.5, [2 / 3, 1 / 3]),
        (rules.Clip(), [[1.0], [2.0], [-8.0]], 1 / 3, [4 / 9, 4 / 9, 1 / 9]),
        (rules.Rlr(3), [[1.0], [2.0], [3.0]], 2, [1 / 3] * 3),
        (rules.Rlr(3), [[-1.0], [4.0], [3.0]], -2, [1 / 3] * 3),
        # From the mean, 4, the distances are 4, 1 and 5.
        (rules.Rfa(iterations=1), [[0.0], [3.0], [9.0]], 96 / 29, [5 / 29, 20 / 29, 4 / 29]),
    ],
    ids=str,
)
def test_cases_worked_on_paper(rule, rows, update, shares):
    combined = step(rule, rows)
    np.testing.assert_allclose(combined.update, [update])
    np.testing.assert_allclose(combined.shares, shares)


def test_the_mean_is_weighted_and_multi_krum_is_not():
    assert step(rules.Mean(), [[1.0], [5.0]], [3, 1]).update == pytest.approx(2)
    assert step(rules.MultiKrum(1), LINE, [9, 1, 1, 1, 1]).update == pytest.approx(11 / 4)


def slow_scores(rows, attackers):
    neighbours = max(1, len(rows) - attackers - 2)
    distances = [sorted(((rows - row) ** 2).sum(axis=1))[1:] for row in rows]
    return [(sum(others[:neighbours]), sum(others)) for others in distances]


@pytest.mark.parametrize("scale", [1e-25, 1, 1e17])
@pytest.mark.parametrize("shared", [0, 1e4])
def test_float32_never_changes_whom_krum_selects(scale, shared):
    """Near ties, a large common part, an outlier, and squares that underflow or overflow."""
    rng = np.random.default_rng(0)
    for _ in range(5):
        twins = np.tile(rng.standard_normal((4, 3000)), (3, 1))
        rows = twins + 1e-6 * rng.standard_normal((12, 3000)) + shared
        rows[0] *= 1e3 * (not shared) + 1
        rows = (scale * rows).astype(np.float32)
        exact = ((rows[:, None].astype(float) - rows) ** 2).sum(axis=2)
        low, high = distance_bounds(Differences.of(rows))
        assert (low <= exact).all() and (exact <= high).all()
        ranked = sorted(range(12), key=slow_scores(rows.astype(float), 2).__getitem__)
        for keep in () if shared else (1, 5, 10):
            shares = rules.MultiKrum(2, keep).aggregate(rules.Updates.of(rows)).shares
            assert set(shares.nonzero()[0]) == set(ranked[:keep])


def slow_around_median(rows, keep):
    return [np.mean(sorted(c, key=lambda v: abs(v - np.median(c)))[:keep]) for c in rows.T]


@pytest.mark.parametrize(("clients", "attackers"), [(7, 1), (10, 1), (12, 2), (23, 5), (4, 0)])
def test_against_slow_obvious_versions(clients, attackers):
    rows = np.random.default_rng(clients).standard_t(3, (clients, 50))
    scores = slow_scores(rows, attackers)
    ranked = sorted(range(clients), key=scores.__getitem__)
    left, chosen = list(rows), []
    while len(chosen) < clients - 2 * attackers:
        scores = slow_scores(np.array(left), attackers)
        chosen.append(left.pop(scores.index(min(scores))))
    expected = {
        rules.Median(): np.median(rows, axis=0),
        rules.TrimmedMean(attackers): np.sort(rows, 0)[attackers : clients - attackers].mean(0),
        rules.AroundMedian(attackers): slow_around_median(rows, clients - attackers),
        rules.Krum(attackers): flower.aggregate_krum([([r], 1) for r in rows], attackers, 0)[0],
        rules.MultiKrum(attackers): rows[ranked[: clients - attackers]].mean(axis=0),
        rules.Bulyan(attackers): slow_around_median(np.array(chosen), clients - 4 * attackers),
    }
    for rule, update in expected.items():
        np.testing.assert_allclose(step(rule, rows).update, update, err_msg=str(rule))


def test_the_threaded_path_matches_numpy():
    rows = np.random.default_rng(0).normal(size=(10, 300_001))
    np.testing.assert_allclose(step(rules.Median(), rows).update, np.median(rows, axis=0))
    np.testing.assert_allclose(step(rules.Mean(), rows).update, rows.mean(axis=0), atol=1e-12)


@pytest.mark.parametrize("count", range(1, NETWORK_ROWS + 2))
def test_every_column_of_zeros_and_ones_is_sorted_and_so_any_column_is(count):
    block = (np.arange(2**count) >> np.arange(count)[:, None] & 1).astype(np.float32)
    np.testing.assert_array_equal(sorted_columns(block.copy()), np.sort(block, axis=0).T)


def test_many_rows_are_sorted_and_summed_in_groups_as_they_are_whole(monkeypatch):
    monkeypatch.setattr("fbftl_flwr.aggregators.linalg.SUMMED_VALUES", 100)
    rng = np.random.default_rng(0)
    rows, weights = rng.standard_normal((231, 53)), rng.integers(3, size=231) / 2
    np.testing.assert_array_equal(sorted_columns(rows.copy()), np.sort(rows, axis=0).T)
    np.testing.assert_allclose(weighted_sum(Differences.of(rows), weights), weights @ rows)


@pytest.mark.parametrize(
    "span", [slice(None), slice(2, 9), slice(4, 5), slice(0, None, 5), slice(11, 13)]
)
def test_blocks_cross_the_borders_between_arrays(span):
    rows, start = np.random.default_rng(0).normal(size=(3, 14)), np.arange(14.0)
    parts = [slice(0, 3), slice(3, 3), slice(3, 4), slice(4, 11), slice(11, 14)]
    differences = Differences([Layer(start[part], list(rows[:, part])) for part in parts])
    np.testing.assert_array_equal(differences.columns(span), (rows - start)[:, span])


def test_rfa_converges_to_the_geometric_median():
    rows = np.random.default_rng(0).normal(size=(9, 3))
    offsets = rows - step(rules.Rfa(iterations=300), rows).update
    pull = (offsets / np.linalg.norm(offsets, axis=1, keepdims=True)).sum(axis=0)
    np.testing.assert_allclose(pull, 0, atol=1e-5)


def test_clip_adds_its_noise_once():
    noise = step(rules.Clip(1, noise=0.5), np.zeros((9, 20_000))).update
    assert noise.std() == pytest.approx(0.5, rel=0.03)


def test_fltrust_rescales_up_and_down_and_ignores_opponents():
    rule = rules.FLTrust(lambda arrays, updates: {"weights": np.array([2.0, 0.0])})
    combined = step(rule, [[0.1, 0], [30, 40], [-1, 0]])
    np.testing.assert_allclose(combined.shares, [1 / 1.6, 0.6 / 1.6, 0])
    np.testing.assert_allclose(combined.update, [(2 + 0.6 * 1.2) / 1.6, 0.6 * 1.6 / 1.6])
    distrusted = step(rule, [[-1, 0], [0, 1]])
    assert not distrusted.update.any()
    assert "unchanged" in distrusted.note


def test_foolsgold_pardons_a_client_that_only_resembles_the_sybils():
    similarity = np.array([[1, 0.9, 0.7, 0], [0.9, 1, 0, 0], [0.7, 0, 1, 0], [0, 0, 0, 1]])
    pardoned = 1 - 0.7 * 0.7 / 0.9
    expected = [0, 0, np.log(pardoned / (1 - pardoned)) + 0.5, 1]
    np.testing.assert_allclose(learning_rates(similarity), expected)


def test_foolsgold_remembers_by_sender_and_looks_at_the_last_matrix():
    layout = Layout({"first": (1, 1), "last": (1, 3), "bias": (1,)})
    alike = np.array([[5, 9, 0, 0, 5], [-5, 9, 0, 0, -5], [5, 0, 0, 9, 5]])
    first = rules.FoolsGold().aggregate(replace(Updates.of(alike), layout=layout))
    np.testing.assert_allclose(first.update, alike[2] / 3)
    apart = replace(Updates.of(np.eye(5)[1:4]), layout=layout, senders=[2, 1, 0])
    assert rules.FoolsGold().aggregate(apart).shares.all()
    assert list(rules.FoolsGold().aggregate(replace(apart, state=first.state)).shares) == [1, 0, 0]


FLAME_ROWS = [[1, 0], [2, 0.02], [6, 0.12], [-30, 0], [0, 40]]


def test_flame_clusters_by_direction_and_clips_to_the_median_of_all():
    combined = step(rules.Flame(noise=0), FLAME_ROWS)
    assert list(combined.shares > 0) == [True, True, True, False, False]
    # The bound is 6. The median of the admitted alone, 2, would have clipped the third.
    np.testing.assert_allclose(combined.update, np.mean(FLAME_ROWS[:3], axis=0))
    longer = step(rules.Flame(noise=0), [[1, 0], [2, 0.02], [60, 1.2], [-3, 0], [0, 4]])
    assert longer.update[0] == pytest.approx((1 + 2 + 3) / 3, rel=1e-3)


def test_flame_noise_is_lambda_times_the_bound():
    rows = np.zeros((5, 20_000))
    rows[:, :2] = FLAME_ROWS
    assert step(rules.Flame(noise=0.01), rows).update[2:].std() == pytest.approx(0.06, rel=0.03)


def test_flame_can_compare_weights():
    updates = replace(Updates.of([[0, 1], [0, 9], [0, 1.1]]), model={"weights": np.array([50, 0])})
    assert list(rules.Flame(compare="weights").aggregate(updates).shares > 0) == [True, False, True]
    assert rules.Flame().aggregate(updates).shares.all()


@pytest.mark.parametrize(
    ("rows", "note"),
    [(np.ones((6, 3)), "stands out"), (np.zeros((6, 3)), "stands out"), (np.eye(2), "too few")],
)
def test_flame_defines_its_degenerate_cases(rows, note):
    combined = step(rules.Flame(noise=0), rows)
    assert note in combined.note
    np.testing.assert_allclose(combined.update, rows.mean(axis=0))


def test_flame_keeps_the_model_when_everything_is_noise(monkeypatch):
    monkeypatch.setattr("hdbscan.HDBSCAN.fit_predict", lambda self, d: np.full(len(d), -1))
    combined = step(rules.Flame(), FLAME_ROWS)
    assert "unchanged" in combined.note
    assert not combined.update.any()


@pytest.mark.parametrize("seed", range(10))
def test_flame_admits_the_first_single_linkage_majority(seed):
    points = np.random.default_rng(seed).normal(size=(10, 4))
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    for reach in np.unique(distances):
        linked = np.linalg.matrix_power(distances <= reach, 10)
        if linked.sum(axis=1).max() > 5:
            break
    assert list(majority_cluster(distances)[0]) == list(linked[linked.sum(axis=1).argmax()])


@pytest.mark.parametrize("rule", [rules.Krum(2), rules.Bulyan(1), rules.TrimmedMean(3)], ids=str)
def test_too_few_updates_are_refused(rule):
    with pytest.raises(InputError, match="needs 7 updates"):
        step(rule, np.eye(6))
