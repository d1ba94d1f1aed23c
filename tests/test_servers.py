"""The rules that run the model, with an audit's server and with an app's own network."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.messages import content, fit_result, play, play_legacy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fbftl_flwr import InputError
from fbftl_flwr.aggregators import DeepSight, Flare, FLTrust
from fbftl_flwr.models.transfer import load_arrays, to_arrays
from fbftl_flwr.strategies import LegacyRobustFedAvg, RobustFedAvg
from fbftl_flwr.training.module_server import ModuleServer
from fbftl_flwr.training.server_context import ServerContext

LABELS = torch.arange(200) % 10
INPUTS = 3 * torch.eye(10)[LABELS] + torch.randn(
    200, 10, generator=torch.Generator().manual_seed(0)
)
DATA = TensorDataset(INPUTS, LABELS)


class Net(nn.Module):
    """Its last layer is declared first."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.last, self.first = nn.Linear(16, 10), nn.Linear(10, 16)

    def forward(self, inputs):
        return self.last(self.first(inputs).relu())


def trained(client):
    """The first two give everything label 0."""
    network, own = Net(), slice(20 * client, 20 * client + 20)
    F.cross_entropy(network(INPUTS[own]), LABELS[own] * (client > 1)).backward()
    return {name: (p - 0.3 * p.grad).detach().numpy() for name, p in network.named_parameters()}


START, REPLIES = to_arrays(Net()), [trained(client) for client in range(10)]


def shares(rule, replies=REPLIES, server=None, legacy=False):
    server = server or ModuleServer(Net(), DATA)
    if legacy:
        strategy = LegacyRobustFedAvg(rule, seed=0, server=server)
        play_legacy(strategy, START, list(map(fit_result, replies)))
    else:
        strategy = RobustFedAvg(rule, seed=0, server=server)
        play(strategy, {name: START[name] for name in replies[0]}, list(map(content, replies)))
    return list(strategy.history[0].shares.values()), strategy.history[0].note


@pytest.mark.parametrize("rule", [DeepSight(), Flare(), FLTrust()], ids=lambda r: r.about.name)
def test_a_drop_in_runs_the_apps_own_network(rule):
    found, _ = shares(rule)
    assert sum(found[:2]) < 0.12  # Under the mean they have 0.2.
    assert sum(found) == pytest.approx(1)
    assert shares(rule, legacy=True)[0] == pytest.approx(found)
    with pytest.raises(InputError, match=r"give the strategy server=ModuleServer\(network, data\)"):
        play(RobustFedAvg(rule), START, list(map(content, REPLIES)))


def test_flare_compares_logits_if_only_the_last_layer_travels():
    heads = [{name: own[name] for name in ("last.weight", "last.bias")} for own in REPLIES]
    found, note = shares(Flare(), heads)
    assert sum(found[:2]) < 0.12  # Under the mean they have 0.2.
    assert "logits" in note


@pytest.mark.parametrize("rule", [DeepSight(), Flare()], ids=lambda r: r.about.name)
def test_a_reply_whose_model_overflows_does_not_crash_the_rule(rule):
    server = ModuleServer(Net(), TensorDataset(INPUTS * 1e22, LABELS))
    huge = {name: np.sign(array) * np.float32(1e17) for name, array in START.items()}
    assert not np.isfinite(server.logits(huge)).any()
    assert sum(shares(rule, [huge, *REPLIES], server)[0]) == pytest.approx(1)


@pytest.mark.parametrize(
    "data",
    [DATA, DataLoader(DATA, batch_size=7), [{"img": x, "label": int(y), "id": 1} for x, y in DATA]],
    ids=["dataset", "loader", "dicts"],
)
def test_an_apps_server_computes_what_its_network_does(data):
    server, network = ModuleServer(own := Net(), data), Net().requires_grad_(False)
    load_arrays(network, REPLIES[0])
    inputs = server.of_one_class(99)
    assert sorted(inputs.tolist()) == sorted(INPUTS[LABELS == 0].tolist())
    hidden = network.first(inputs).relu()
    np.testing.assert_allclose(server.hidden(REPLIES[0], inputs), hidden, atol=1e-5)
    np.testing.assert_allclose(server.logits(REPLIES[0], inputs), network(inputs), atol=1e-5)
    np.testing.assert_equal(to_arrays(own), START)


def test_an_apps_server_refuses_what_does_not_fit():
    for network, data in [(Net, DATA), (Net(), []), (nn.Linear(3, 2), DATA), (Net(), [{"x": 1}])]:
        with pytest.raises(InputError, match=r"expected a network|cannot run the network"):
            ModuleServer(network, data)
    with pytest.raises(InputError, match="do not fit the server's network"):
        shares(Flare(), server=ModuleServer(nn.Linear(10, 10), DATA))


def test_an_audits_server_gives_what_the_last_layer_is_fed(plan, learner):
    server = ServerContext(learner, plan.data.public, plan.data.calibration)
    arrays = {name: 2 * array for name, array in learner.pretrained.items()}
    *_, weight, bias = arrays.values()
    assert server.of_one_class(5).labels.unique(return_counts=True)[1].tolist() == [5]
    for inputs in (server.of_one_class(5), server.noise(5)):
        logits = server.hidden(arrays, inputs) @ weight.T + bias
        np.testing.assert_allclose(server.logits(arrays, inputs), logits, atol=1e-3)
