"""`VotingFedAvg` in someone else's app."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping
from support.messages import content

from fbftl_flwr import InputError, RunError
from fbftl_flwr.aggregators import CenteredClip, Krum, Median
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.strategies import Robust, VotingFedAvg
from fbftl_flwr.wire.groups import Groups
from fbftl_flwr.wire.records import from_record, to_record

START = {"w": np.zeros(3, np.float32)}


class Deployed(LocalGrid):
    absent = ()

    def get_node_ids(self):
        return [node for node in self.contexts if node not in self.absent]


def honest(node, weights):
    return content({"w": weights + np.float32([0, 1 + node, 0.5])}, 10 + 40 * (node == 5))


def grid_of(hostile=None, kind=LocalGrid, nodes=10):
    """Nodes 0 and 1 answer with `hostile`."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        answer = hostile if hostile and context.node_id < 2 else honest
        weights = from_record(message.content["arrays"])["w"]
        return Message(answer(context.node_id, weights), reply_to=message)

    return kind(app, nodes)


def started(grid, rule=None, **options):
    strategy = VotingFedAvg(rule, fraction_evaluate=0.0, seed=0, **options)
    strategy.result = strategy.start(grid, to_record(START), num_rounds=3)
    return strategy


def weights_of(strategy):
    return [from_record(model)["w"].tolist() for model in strategy.models]


def answers_of(strategy):
    return strategy.vote(lambda arrays: from_record(arrays)["w"][None])


@pytest.mark.parametrize("groups", [5, 10])
@pytest.mark.parametrize(
    "hostile",
    [
        lambda node, weights: content({"w": np.float32([1e9, 0, 0])}, 10**12),
        lambda node, weights: content({"w": np.float64([1e9, 0, 0])}, 1e-9),
        lambda node, weights: content({"w": np.int64([9, 0, 0])}),
        lambda node, weights: content({"w": weights * np.nan}),
        lambda node, weights: content({"w": np.ones(7)}),
        lambda node, weights: content({"other": weights}),
        lambda node, weights: 1 / 0,
    ],
)
def test_hostile_nodes_reach_no_other_group(hostile, groups):
    options = {"rule": CenteredClip() if groups == 5 else None, "groups": groups, "count_cap": 2}
    clean, attacked = (started(grid_of(own), **options) for own in (None, hostile))
    assert weights_of(attacked)[2:] == weights_of(clean)[2:]
    assert {from_record(model)["w"].dtype for model in attacked.models} == {np.dtype("f4")}
    assert answers_of(clean).safe_against == [(groups - 1) // 2]
    assert answers_of(attacked).classes == answers_of(clean).classes == [1]


def test_each_group_trains_on_from_its_own_model_and_the_app_gets_their_median():
    strategy = started(grid_of(nodes=3))
    assert weights_of(strategy) == [[0, 3, 1.5], [0, 6, 1.5], [0, 9, 1.5]]
    assert from_record(strategy.result.arrays)["w"].tolist() == [0, 6, 1.5]


@pytest.mark.parametrize("count", [1, 4, 19])
def test_the_groups_median_is_numpys_for_any_kind_of_array(count):
    rng = np.random.default_rng(0)
    forms = {"matrix": ((3, 5), "f4"), "wide": (4, "f8"), "counter": ((), "i8"), "none": (0, "f4")}
    groups = Groups({0: 0}, START, lambda group: None)
    groups.models = [
        {
            name: np.array(rng.integers(99, size=size) * 2, kind)
            for name, (size, kind) in forms.items()
        }
        for _ in range(count)
    ]
    for name, found in groups.median().items():
        expected = np.median([own[name] for own in groups.models], axis=0)
        np.testing.assert_array_equal(found, np.array(expected, forms[name][1]), strict=True)


def test_a_failed_group_is_a_hostile_vote_and_only_all_of_them_end_the_run():
    assert answers_of(started(grid_of(lambda *_: 1 / 0))).safe_against == [2]
    with pytest.raises(RunError, match="every group failed"):
        started(grid_of(lambda *_: 1 / 0, nodes=2))


def test_a_deployment_proves_only_for_registered_nodes_and_asks_no_other():
    assert answers_of(started(grid_of(kind=Deployed))).safe_against is None
    strategy = started(grid_of(kind=Deployed), nodes=[7, 3, 4])
    assert answers_of(strategy).safe_against == [1]
    assert strategy.history[-1].sampled == [3, 4, 7]


def test_an_absent_node_does_not_change_who_else_is_sampled():
    whole, holed = grid_of(kind=Deployed), grid_of(kind=Deployed)
    holed.absent = (0,)
    first, second = (started(own, nodes=range(10), fraction_train=0.5) for own in (whole, holed))
    assert weights_of(first)[1:] == weights_of(second)[1:]
    assert any(record.missing == [0] for record in second.history)


def test_what_would_void_the_proof_is_refused():
    with pytest.raises(InputError, match="exclude_suspects"):
        VotingFedAvg(exclude_suspects=True)
    with pytest.raises(InputError, match="groups: it takes"):
        started(grid_of(), Krum(1), groups=5)
    private = DifferentialPrivacyServerSideFixedClipping(VotingFedAvg(), 0.0, 1.0, 10)
    with pytest.raises(InputError, match="already checks replies"):
        Robust(VotingFedAvg(), Median())
    with pytest.raises(InputError, match="voids its proof"):
        private.configure_train(1, ArrayRecord([np.zeros(3)]), ConfigRecord(), grid_of())
