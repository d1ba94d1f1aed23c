"""What deployed clients receive and send, with and without data of their own."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Message, RecordDict
from support.images import pictures, write_folder
from support.scenarios import SMALL, run

from fbftl_flwr import InputError, load_scenario
from fbftl_flwr.assembly.agreement import shared_settings
from fbftl_flwr.assembly.client_setup import ClientSetup
from fbftl_flwr.assembly.model import build_learner
from fbftl_flwr.assembly.outline import DataOutline
from fbftl_flwr.assembly.plan import make_plan
from fbftl_flwr.client_app import build_client_app
from fbftl_flwr.client_app.host import ClientHost
from fbftl_flwr.client_app.own_data import OwnData, unsent_sample
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.files import read_arrays
from fbftl_flwr.disk.hashing import digest_arrays
from fbftl_flwr.engines.futures_grid import empty_context
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.server_app.audit import Audit
from fbftl_flwr.training.learner import Learner, LocalSettings, coral_loss, coral_loss_against

SETTINGS = {"data.source": "server", "data.size": 16, "clients.count": 2, "clients.attackers": 1}
SETTINGS |= {"pretrain.epochs": 2, "rounds": 1, "attack.steps": 2}


@pytest.fixture(autouse=True)
def folders(in_scratch_folder, empty_cache):
    write_folder(Path("server"), *pictures(20, side=16))
    write_folder(Path("own"), *pictures(5, side=16, seed=1))
    write_folder(Path("public"), *pictures(4, side=16, seed=2))


def scenario(*changes):
    merged = SMALL | SETTINGS
    for change in changes:
        merged |= change
    return load_scenario(overrides=merged)


def deploy(settings, *clients):
    """Each client is given as the settings in which it differs from the server."""
    sites = [ClientHost(scenario(settings, own), partition=n) for n, own in enumerate(clients)]
    app = build_client_app(lambda message, context: sites[context.node_id])
    return Audit(scenario(settings), Path("out")).run(LocalGrid(app, len(sites)), simulated=False)


def received_images():
    bundles = [read_arrays(path)[0] for path in cache.folder("received").glob("*.safetensors")]
    assert bundles
    arrays = [array for bundle in bundles for array in bundle.values()]
    return {i.tobytes() for a in arrays if a.dtype == np.uint8 and a.ndim == 4 for i in a}


def test_clients_that_hold_the_data_are_sent_no_image_and_give_the_simulated_model():
    assert deploy({}, {}, {}).model_digest == run(SETTINGS).model_digest
    assert not received_images()


def test_clients_own_images_are_not_sent_to_each_other():
    for seed, site in enumerate("ab"):
        write_folder(Path("sites", site), *pictures(10, side=16, seed=seed))
    deploy({"data.source": "sites", "data.partition": "natural"}, {}, {})
    assert not received_images()


def test_an_attacker_with_its_own_data_is_sent_no_private_image_and_still_attacks():
    result = deploy({}, {"data.source": "own"}, {"data.source": "own"})
    assert (result.faults, result.attack_complete, received_images()) == ([], True, set())


def test_only_the_images_marked_public_are_sent():
    deploy({"data.public": "public"}, {}, {"data.source": "own"})
    marked = pictures(4, side=16, seed=2)[0].transpose(0, 3, 1, 2)
    assert received_images() == {image.tobytes() for image in marked}


@pytest.mark.parametrize("own_data", [True, False])
def test_a_published_set_is_sent_only_if_a_client_needs_it(own_data, plan, learner):
    sent = ClientSetup.of(plan.scenario, plan.data, learner.reference, {}, own_data=own_data)
    assert ("images" in sent.to_arrays()) == own_data


def test_the_statistics_are_the_covariance_of_the_public_logits():
    plan = make_plan(scenario())
    reference = build_learner(plan.scenario, plan.pretrainer.model(), plan.data.shared()).reference
    sent, logits = (
        ClientSetup.of(plan.scenario, plan.data, reference, {}, own_data=True),
        reference.logits(reference.public),
    )
    np.testing.assert_allclose(sent.covariance, np.cov(logits.numpy().T), rtol=1e-3, atol=1e-7)
    other = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        coral_loss_against(other, sent.covariance), coral_loss(other, logits)
    )


def test_training_moves_the_logits_towards_the_covariance(plan, learner):
    def trained(coral):
        aligned = Learner(learner.reference, LocalSettings(epochs=5, coral=coral), frozen=True)
        aligned.public_covariance = torch.eye(10)
        examples = aligned.examples(plan.data.client(0))
        arrays = aligned.train(aligned.pretrained, examples, np.random.default_rng(0))
        logits = aligned.module(arrays)(examples.inputs(torch.arange(len(examples))))
        return coral_loss_against(logits, torch.eye(10)).item()

    assert trained(1.0) < trained(0.0) / 2


def test_reading_images_that_were_not_sent_names_the_fix(plan):
    with pytest.raises(InputError, match=r"unless the server has data\.public"):
        unsent_sample(DataOutline.of(plan.scenario, plan.data)).pixels("cpu")


def test_an_attacker_without_the_target_class_is_refused_on_joining():
    shutil.rmtree("own/blue")
    with pytest.raises(InputError, match=r"Client 0: its attack needs images of attack\.target"):
        deploy({}, {"data.source": "own"}, {})


def test_a_near_copy_of_the_servers_folder_is_not_trained_on_its_test_images():
    shutil.copytree("server", "copy")
    shutil.copy("own/blue/0.png", "copy/blue/extra.png")
    result = deploy({"attack.name": "none", "clients.attackers": 0}, {}, {"data.source": "copy"})
    assert [(c.own_data, c.test_copies) for c in result.clients] == [(False, 0), (True, 12)]


def test_copies_are_found_in_data_that_was_first_decoded_at_another_size():
    plan, theirs = make_plan(scenario()), scenario({"data.size": 24})
    own = OwnData.of(theirs, ClientHost(theirs).source, DataOutline.of(plan.scenario, plan.data))
    scored = {digest_arrays({"": image.numpy()}) for image in plan.data.test.images}
    kept = {digest_arrays({"": image.numpy()}) for image in own.samples.images}
    assert (own.test_copies, len(kept), kept & scored) == (12, 48, set())


def test_a_client_that_holds_only_test_images_is_refused():
    write_folder(Path("parts/train"), *pictures(20, side=16))
    shutil.copytree("own", "parts/test")
    with pytest.raises(InputError, match="Client 1: its data has no training image"):
        deploy({"data.source": "parts"}, {}, {"data.source": "own"})


def test_a_client_whose_public_set_is_not_the_servers_is_refused():
    with pytest.raises(InputError, match="Client 1 divides the data differently"):
        deploy({"data.public": "public"}, {}, {"data.public": "own"})


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (FileNotFoundError("/srv/secret/a.png"), "it raised FileNotFoundError"),
        (InputError("data.source: class 'secret'"), "its data.source cannot be used"),
        (InputError("cannot read /srv/secret: gone"), "its configuration cannot be used"),
    ],
)
def test_a_deployed_clients_errors_stay_in_its_own_log(error, reason, caplog):
    def fail(message, context):
        raise error

    app = build_client_app(fail)
    LocalGrid(app, 0)  # A message needs a run.
    reply = app(Message(RecordDict(), 0, "train"), empty_context())
    assert reply.error.reason == f"{reason}; its own log says why"
    assert "secret" in caplog.text


def test_paths_in_a_plug_ins_options_are_compared_but_not_sent():
    def sent(path):
        options = {"defense.filter": "mine:Filter", "defense.filter_options.table": path}
        return shared_settings(scenario(options), own_data=True)

    assert "secret" not in str(sent("/srv/secret"))
    assert sent("/srv/secret") == sent("/srv/secret") != sent("/srv/other")
