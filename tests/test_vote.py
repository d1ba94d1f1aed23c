"""Audits with `defense.ensemble=vote`."""

import errno
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Error, Message
from support.scenarios import ADAPTIVE, SMALL, own, run

import fbftl_flwr
from fbftl_flwr import InputError, RunError
from fbftl_flwr.aggregators.election import Election, unpack
from fbftl_flwr.client_app import build_client_app
from fbftl_flwr.client_app.host import ClientHost
from fbftl_flwr.disk.files import read_arrays
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.evaluation import vote_bounds
from fbftl_flwr.report.summary import summarise
from fbftl_flwr.server_app.audit import Audit
from fbftl_flwr.store import run_folder

VOTE = {"defense.ensemble": "vote", "clients.count": 5, "clients.attackers": 1, "rounds": 1}
VOTE |= {"attack.name": "pattern", "attack.poison_rate": 1}
SGD = {"clients.training": "sgd", "rounds": 2}


def heads_of(folder):
    heads = unpack(read_arrays(Path(folder, "model.safetensors"))[0])
    return [b"".join(map(bytes, head.values())) for head in heads]


def holds(result):
    proof, success = result.certificate.clients, result.attack_success
    within = success is None or success.attacked.rate <= proof.success_bound.rate
    return within and 0 < proof.accuracy.rate <= result.accuracy and not proof.failed_groups


def test_a_run_proves_reports_loads_and_exports_one_module(plan):
    result = run(VOTE, "out")
    proof = result.certificate.clients
    assert holds(result)
    assert (proof.attackers, proof.groups, proof.adapted_triggers) == (1, 4, False)
    accuracies = [point.accuracy.rate for point in proof.curve]
    assert accuracies == sorted(accuracies, reverse=True)
    assert (accuracies[1], accuracies[-1]) == (proof.accuracy.rate, 0)
    assert proof.curve[-1].success_bound.rate == 1
    for text in (summarise(Path("out")), Path("out/report.html").read_text()):
        assert all(words in text for words in ("against any 1 hostile client", "Sybil"))
    model, pixels, calls = fbftl_flwr.load_model("out"), plan.data.test.pixels("cpu"), []
    with torch.no_grad(), model.backbone.register_forward_hook(lambda *_: calls.append(1)):
        answers = model(pixels).argmax(dim=1)
    assert len(calls) == 1
    assert proof.accuracy.rate <= (answers == plan.data.test.labels).double().mean()
    exported = torch.export.load(fbftl_flwr.export_model("out")).module()
    assert torch.equal(exported(pixels).argmax(dim=1), answers)
    with pytest.raises(InputError, match="heads vote"):
        fbftl_flwr.load_weights("out")


@pytest.mark.parametrize(
    ("training", "attack"),
    [
        ({}, {"attack.scale": 1e6}),
        ({}, {"attack.update": "tailored"}),
        ({}, {"attack.name": "none", "attack.update": "ipm"}),
        (SGD | {"defense.aggregator": "centered-clip"}, {"attack.scale": "auto"}),
    ],
)
def test_attackers_change_their_own_groups_heads_and_no_other(training, attack):
    settings = VOTE | {"clients.count": 10, "clients.attackers": 2, "defense.groups": 5} | training
    run(settings | {"attack.name": "none"}, "clean")
    result = run(settings | attack, "out")
    assert holds(result)
    assert result.attack_complete
    changed = np.not_equal(*(np.array(heads_of(folder), object) for folder in ("clean", "out")))
    assert changed.tolist() == [True, True, False, False, False]


def test_a_hostile_majority_wins_and_the_bound_says_so():
    result = run(VOTE | {"clients.attackers": 3, "attack.update": own("AlwaysFirstClass")}, "out")
    proof = result.certificate.clients
    assert (result.verdict.kind, proof.accuracy.rate, proof.success_bound.rate) == (
        "accuracy-attack",
        0,
        1,
    )
    assert "are a majority" in summarise(Path("out"))


def test_the_adaptive_attacker_gets_through_and_its_second_triggers_are_bounded_too():
    settings = VOTE | ADAPTIVE | {"attack.name": "fb-ftl", "attack.tau": 0.3, "attack.target": 8}
    result = run(settings | {"attack.restarts": 1, "evaluation.triggered": 16, "rounds": 2}, "out")
    assert holds(result)
    assert result.certificate.clients.adapted_triggers
    # Both rounds give the same heads, and only the last is attacked again.
    first = json.loads(Path("out/rounds.jsonl").read_text().splitlines()[0])["attacked"]
    assert result.attack_success.attacked.rate > first["success"]["rate"]


def test_a_broken_bound_fails_the_run(monkeypatch):
    monkeypatch.setattr(Election, "can_win", lambda self, *_: np.zeros(len(self.votes), bool))
    with pytest.raises(RunError, match="proof is wrong"):
        run(VOTE | {"clients.attackers": 3, "attack.update": own("AlwaysFirstClass")}, "out")
    assert not Path("out/result.json").exists()


def test_the_proof_must_hold_in_the_deployed_precision_too(monkeypatch):
    real = vote_bounds._as_deployed
    monkeypatch.setattr(vote_bounds, "_as_deployed", lambda *given: real(*given).roll(1, 0))
    assert run(VOTE).certificate.clients.accuracy.rate < 0.3


def test_the_proof_passes_through_the_eraser_but_not_through_an_unknown_defence(plan):
    erase = {"defense.inference": "erase", "defense.detector_steps": 3, "defense.false_alarms": 0.5}
    result, plain = run(VOTE | erase, "out"), run(VOTE)
    assert holds(result)
    assert result.certificate.clients.accuracy.rate < plain.certificate.clients.accuracy.rate
    assert fbftl_flwr.load_model("out").model.head.voters == 4
    unknown = run(VOTE | {"defense.inference": own("Quantise")})
    assert unknown.certificate is None
    assert any("nothing is proven" in warning for warning in unknown.warnings)


def stop_after_round_one(monkeypatch, start):
    real = run_folder.write_arrays

    def full(path, arrays, notes=None, **options):
        if notes and notes.get("round") == "2":
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path, arrays, notes, **options)

    with monkeypatch.context() as patched, pytest.raises(RunError, match="No space"):
        patched.setattr(run_folder, "write_arrays", full)
        start()


def test_it_resumes_with_each_groups_memory_and_the_shared_patch(monkeypatch):
    settings = VOTE | SGD | {"defense.aggregator": "centered-clip", "attack.name": "a3fl"}
    settings |= {"attack.passes": 1, "attack.images": 8, "defense.clip_radius": 0.01}
    expected = run(settings)
    stop_after_round_one(monkeypatch, lambda: run(settings, "out"))
    resumed = fbftl_flwr.run(out="out", resume=True)
    assert resumed.model_copy(update={"seconds": expected.seconds}) == expected
    assert holds(resumed)
    assert resumed.certificate.clients.adapted_triggers


def deployed(settings, *, bound=range(5), failing=(), resume=False):
    """Each node is a client of its own, and those in `bound` have their partition's token."""
    scenario = fbftl_flwr.load_scenario(overrides=SMALL | VOTE | settings)
    hosts = [ClientHost(scenario, partition=node) for node in range(5)]
    app = build_client_app(lambda message, context: hosts[context.node_id])

    def answer(message, context):
        if context.node_id in failing and message.metadata.message_type == "train":
            return Message(Error(2, "out of cheese"), reply_to=message)
        return app(message, context)

    grid = LocalGrid(answer, 5)
    grid.partition_of = lambda node: node if node in bound else None
    return Audit(scenario, Path("out"), resume=resume).run(grid, simulated=False)


def test_a_deployment_with_tokens_gives_the_simulations_model_and_proof():
    result, expected = deployed({}), run(VOTE)
    assert (result.model_digest, result.certificate) == (
        expected.model_digest,
        expected.certificate,
    )


def test_one_client_without_its_token_voids_the_proof_even_before_a_resume(monkeypatch):
    stop_after_round_one(monkeypatch, lambda: deployed({"rounds": 2}, bound=range(4)))
    result = deployed({"rounds": 2}, resume=True)
    assert result.certificate is None
    assert any("bound a client to partition 4," in warning for warning in result.warnings)


def test_a_group_that_fails_is_one_more_hostile_vote():
    proof = deployed({"defense.groups": 5}, failing=[3]).certificate.clients
    whole = run(VOTE | {"defense.groups": 5}).certificate.clients
    assert proof.failed_groups == [3]
    assert whole.curve[2].accuracy.rate <= proof.accuracy.rate <= whole.accuracy.rate
    assert proof.curve[2].accuracy.rate == 0 < whole.curve[2].accuracy.rate
    assert json.loads(Path("out/rounds.jsonl").read_text())["attacked"]["failed"].keys() == {"3"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.frozen": False}, "defense.ensemble: it needs a head on a frozen backbone"),
        ({"defense.repair": "fine-tune"}, "defense.repair: .* defense.ensemble"),
        ({"rounds": 0}, "rounds: with 0"),
        ({"defense.groups": 6}, "defense.groups: 6 groups"),
        ({"defense.aggregator": "krum"}, "defense.aggregator: it runs within each group"),
        ({"attack.neurotoxin": 0.5}, "attack.neurotoxin: .* clients.training=sgd"),
        ({"clients.training": "closed-form", "clients.fraction": 0.5}, "clients.fraction: "),
        ({"clients.training": "closed-form", "defense.aggregator": "median"}, "defense.aggregator"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(settings, message):
    with pytest.raises(InputError, match=message):
        run(VOTE | settings, "out")
    assert not Path("out").exists()
