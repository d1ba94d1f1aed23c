import copy
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.runtime import compute
from fbftl_flwr.runtime.cores import core_count
from fbftl_flwr.training.learner import Learner, LocalSettings, coral_loss
from fbftl_flwr.training.pretrain import Schedule, augment
from fbftl_flwr.training.reference import Reference, embed
from fbftl_flwr.training.sgd import Sgd


def test_coral_is_the_distance_between_covariances():
    source, target = np.random.default_rng(0).normal(size=(2, 9, 4))
    expected = ((np.cov(source.T) - np.cov(target.T)) ** 2).sum() / (4 * 4**2)
    assert coral_loss(torch.tensor(source), torch.tensor(target)).item() == pytest.approx(expected)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_the_optimiser_matches_torchs(momentum):
    ours = torch.nn.Linear(3, 2)
    theirs, inputs = copy.deepcopy(ours), torch.arange(12.0).view(4, 3)
    fast = Sgd(ours, max_norm=1.0, momentum=momentum, decay=0.01)
    slow = torch.optim.SGD(
        theirs.parameters(), 0.1, momentum, weight_decay=0.01, nesterov=momentum > 0
    )
    for _ in range(4):
        fast.step(ours(inputs).square().mean(), 0.1)
        slow.zero_grad()
        theirs(inputs).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        slow.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_the_schedule_is_the_papers_after_a_short_warm_up():
    rates = [Schedule().rate(step, steps_per_epoch=100) for step in (0, 30, 499, 500, 999)]
    assert rates == pytest.approx([0.1 / 30, 0.1, 0.1, 0.01, 0.01])


def test_augmenting_only_shifts_and_flips():
    image = torch.arange(200.0).view(1, 2, 10, 10)
    padded = F.pad(image, (1, 1, 1, 1), mode="replicate")[0]
    crops = [padded[:, top : top + 10, left : left + 10] for top in range(3) for left in range(3)]
    allowed = {tuple(each.flatten().tolist()) for crop in crops for each in (crop, crop.flip(2))}
    made = augment(image.repeat(400, 1, 1, 1), Schedule(flip=True), np.random.default_rng(0))
    assert {tuple(each.flatten().tolist()) for each in made} == allowed


@pytest.mark.parametrize("coral", [0.0, 0.5])
def test_training_on_embeddings_equals_training_through_the_frozen_backbone(coral, plan, learner):
    samples, public = plan.data.client(0), learner.reference.public
    settings = LocalSettings(batch_size=24, coral=coral)
    fast = Learner(learner.reference, settings, frozen=True)
    trained = fast.train(fast.pretrained, fast.examples(samples), np.random.default_rng(0))

    model, rng = copy.deepcopy(learner.reference.model).freeze().train(), np.random.default_rng(0)
    optimiser = torch.optim.SGD(model.head.requires_grad_(True).parameters(), lr=0.1)
    rng.integers(2**63)
    for index in torch.tensor(rng.permutation(len(samples))).split(24):
        logits = model(samples[index].pixels("cpu"))
        loss = F.cross_entropy(logits, samples.labels[index])
        if coral:
            drawn = public[torch.tensor(rng.integers(len(public), size=24))]
            difference = logits.T.cov() - model(drawn.pixels("cpu")).T.cov()
            loss = loss + coral * difference.square().sum() / 400
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.head.parameters(), 5.0)
        optimiser.step()
    for name, slow in to_arrays(model.head, "head.").items():
        moved = np.linalg.norm(slow - fast.pretrained[name])
        assert np.linalg.norm(trained[name] - slow) < 0.1 * moved


def test_embeddings_do_not_depend_on_the_thread_count(plan, learner):
    results = []
    for count in (1, 2):
        with compute.threads(count):
            results.append(embed(learner.reference.fast.backbone, plan.data.test))
    assert torch.equal(*results)


def test_chunks_finish_even_when_every_worker_is_waiting_for_their_caller():
    release = threading.Event()
    waiting = [compute._workers().submit(release.wait, 30) for _ in range(core_count())]
    assert compute.map_chunks(abs, [-1, -2, -3], torch.device("cpu"), "") == [1, 2, 3]
    release.set()
    assert all(future.result() for future in waiting)


def test_a_client_with_no_images_has_no_examples(plan, learner):
    assert len(learner.examples(plan.data.test[:0])) == 0


def test_a_pool_is_embedded_once_and_gives_any_part_its_own_embeddings(plan, learner, empty_cache):
    reference = Reference(learner.reference.model, learner.reference.public)
    reference.pool(plan.data.private)
    for part in (plan.data.private[5:300], plan.data.private[torch.tensor([400, 3, 77])]):
        assert torch.equal(reference.features(part), embed(reference.fast.backbone, part))
    assert len(list(empty_cache.glob("embeddings/*.safetensors"))) == 1
    outside = plan.data.test[:9]
    assert torch.equal(reference.features(outside), embed(reference.fast.backbone, outside))
