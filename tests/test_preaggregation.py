"""NNM, bucketing and ARC, alone and before a rule."""

from dataclasses import replace

import numpy as np
import pytest
from support.messages import RULES

from fbftl_flwr import InputError
from fbftl_flwr import aggregators as rules
from fbftl_flwr.aggregators import Arc, Bucketing, Combined, Nnm, Preaggregated, Updates

STEPS = [Nnm(1), Bucketing(), Arc(1)]


def mixed(step, rows, **options):
    return step.preaggregate(Updates.of(rows, **options)).updates.matrix


def before(steps, rule, rows, **options):
    return Preaggregated(steps, rule).aggregate(Updates.of(rows, **options))


def test_cases_worked_on_paper():
    np.testing.assert_allclose(mixed(Nnm(1), [[0], [1], [2], [10]]).ravel(), [1, 1, 1, 13 / 3])
    clipped = mixed(Arc(1), [[1], [2], [3], [4], [-100]])
    np.testing.assert_allclose(clipped.ravel(), [1, 2, 3, 4, -4])
    buckets = mixed(Bucketing(), np.eye(5))
    assert [sorted(row[row > 0]) for row in buckets] == [[0.5, 0.5], [0.5, 0.5], [1]]
    assert (np.count_nonzero(buckets, axis=0) == 1).all()
    assert (buckets != mixed(Bucketing(), np.eye(5), seed=1)).any()


@pytest.mark.parametrize(
    ("clients", "f", "width"), [(3, 1, 9), (10, 3, 40_001), (20, 4, 9), (4, 0, 9)]
)
def test_against_slow_obvious_versions(clients, f, width):
    rows = np.random.default_rng(clients).standard_t(3, (clients, width))
    nearest = [sorted(rows, key=lambda r: np.linalg.norm(r - row))[: clients - f] for row in rows]
    np.testing.assert_allclose(mixed(Nnm(f), rows), np.mean(nearest, axis=1), atol=1e-12)
    bound = sorted(map(np.linalg.norm, rows), reverse=True)[int(2 * f * (clients - f) / clients)]
    clipped = [row * min(1, bound / np.linalg.norm(row)) for row in rows]
    np.testing.assert_allclose(mixed(Arc(f), rows), clipped)
    shuffled = rows[np.random.default_rng(0).permutation(clients).argsort()]
    means = [shuffled[first : first + 3].mean(axis=0) for first in range(0, clients, 3)]
    np.testing.assert_allclose(mixed(Bucketing(3), rows), means, atol=1e-12)


def test_figures_from_byzfl():
    """As its release 0.0.11 computes them."""
    rows = np.array([[1, 2], [2, -1], [0, 3], [4, 4], [-3, 1], [20, -9], [-8, 30]])
    combined = before([Arc(2), Nnm(2)], rules.TrimmedMean(2), rows)
    np.testing.assert_allclose(combined.update, [0.6723253253656418, 2.1954466965455097])
    rule = rules.CenteredClip(radius=3, iterations=2)
    second = replace(Updates.of(rows[::-1] / 2), state=rule.aggregate(Updates.of(rows)).state)
    expected = [0.7244463940471684, 1.1907145306803548]
    np.testing.assert_allclose(rule.aggregate(second).update, expected)


@pytest.mark.parametrize("step", [Nnm(2), Bucketing()], ids=str)
def test_mixing_brings_krum_nearer_the_mean_of_clients_that_differ(step):
    rows = np.eye(20)
    rows[:2] = 50
    errors = [
        np.linalg.norm(before(steps, rules.Krum(2), rows).update - rows[2:].mean(axis=0))
        for steps in ([], [step])
    ]
    assert errors[1] < 0.75 * errors[0]


def test_shares_are_traced_back_to_the_senders():
    line = [[0], [1], [2], [10]]
    np.testing.assert_allclose(before([Nnm(1)], rules.Median(), line).shares, [1 / 3] * 3 + [0])
    # The last is clipped to 2, which keeps a fifth of it.
    np.testing.assert_allclose(
        before([Arc(1)], rules.Mean(), line).shares, np.array([5, 5, 5, 1]) / 16
    )
    # What is left of a huge update counts as if it had been only 10 times the median.
    huge = before([Arc(1)], rules.Mean(), [*line[:3], [1e15]])
    assert huge.shares[3] == pytest.approx((2 / 15) / (3 + 2 / 15))
    rows = np.random.default_rng(0).normal(size=(11, 4))
    combined = before([Nnm(1), Bucketing()], rules.Krum(1), rows)
    np.testing.assert_allclose(combined.shares @ rows, combined.update)


def test_a_short_bucket_weighs_less():
    rows = np.random.default_rng(0).normal(size=(7, 4))
    np.testing.assert_allclose(before([Bucketing(3)], rules.Mean(), rows).update, rows.mean(axis=0))


@pytest.mark.parametrize("name", RULES)
def test_all_steps_run_before_any_rule_on_any_round(name):
    rng = np.random.default_rng(0)
    wild = rng.normal(size=(13, 8)) * rng.choice([0, 1e-40, 1, 1e17], (13, 1))
    for rows in (np.zeros((13, 8)), np.ones((13, 8)), wild):
        updates = Updates.of(rows.astype(np.float32))
        combined = Preaggregated(STEPS, RULES[name]).aggregate(updates)
        assert np.isfinite(combined.update).all()
        assert combined.shares.shape == (13,)
        assert combined.shares.sum() == pytest.approx(1) or not combined.shares.any()
        np.testing.assert_array_equal(updates.matrix, rows.astype(np.float32))


class Counting:
    def aggregate(self, updates):
        updates.matrix[0] = 0
        state = {"rounds": updates.state.get("rounds", np.array(0)) + 1}
        return Combined(updates.matrix[1], np.eye(len(updates))[1], "a note", state)


def test_a_plug_in_keeps_its_state_and_note_and_may_edit_tied_rows():
    rule, updates = Preaggregated([Nnm(1)], Counting()), Updates.of([[0], [1], [2], [10]])
    second = rule.aggregate(replace(updates, state=rule.aggregate(updates).state))
    assert (second.state["rounds"], second.note, second.update) == (2, "a note", pytest.approx(1))


@pytest.mark.parametrize(
    ("steps", "rule", "minimum", "needs_start"),
    [
        ([Nnm(3)], rules.Median(), 7, False),
        ([Nnm(1)], rules.Clip(), 3, True),
        ([Arc(1)], rules.Krum(1), 5, True),
        ([Bucketing()], rules.TrimmedMean(3), 13, False),
        ([Bucketing(3), Nnm(2)], rules.Mean(), 13, False),
        ([Nnm(2), Bucketing(3)], rules.Mean(), 5, False),
    ],
)
def test_the_minimum_is_the_fewest_updates_that_work(steps, rule, minimum, needs_start):
    whole = Preaggregated(steps, rule)
    assert (whole.minimum, whole.needs_start) == (minimum, needs_start)
    assert whole.aggregate(Updates.of(np.eye(minimum))).shares.sum() == pytest.approx(1)
    with pytest.raises(InputError, match=f"needs {minimum} updates"):
        whole.aggregate(Updates.of(np.eye(minimum - 1)))


@pytest.mark.parametrize(
    ("steps", "rule"),
    [(Nnm(1), rules.Mean()), ([Nnm], rules.Mean()), (["nnm"], rules.Mean()), ([], Nnm(1))],
)
def test_wrong_parts_are_refused(steps, rule):
    with pytest.raises(InputError, match="expected a"):
        Preaggregated(steps, rule)
