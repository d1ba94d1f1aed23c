import errno
import json
import logging
import random
import signal
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import own_code
from support.processes import ROOT, wait_until
from support.scenarios import ADAPTIVE, ERASE, as_options, own, run

import fbftl_flwr
from fbftl_flwr import InputError, RunError
from fbftl_flwr.client_app import build_client_app
from fbftl_flwr.client_app.host import ClientHost
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.hashing import digest_arrays
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.methods import stages
from fbftl_flwr.methods.catalogue import CATALOGUE, TOLD_ATTACKERS
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.server_app.audit import Audit
from fbftl_flwr.store import run_folder
from fbftl_flwr.store.run_folder import RunFolder

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def rounds_of(out):
    return RunFolder(Path(out)).read_rounds()


def test_the_default_audit(processes, empty_cache):
    output = processes.start("fbftl", "run", PYTHONPATH=ROOT).finish()
    (folder,) = Path("runs").iterdir()
    assert "<svg" in (folder / "report.html").read_text()
    result = json.loads((folder / "result.json").read_text())
    success = result["attack_success"]
    assert result["accuracy"] >= 0.9
    # The rate moves by several points with the processor's rounding.
    assert success["attacked"]["low"] > 0.5
    assert result["effects"]["success"]["low"] > 0.15
    assert result["verdict"]["kind"] == "backdoor"
    assert success["pretrained"]["low"] > result["trigger"]["noise_success"]["high"]
    assert (result["format"], result["filter"], result["faults"]) == (2, None, [])
    assert {"pretrain", "triggers", "rounds", "total"} <= result["seconds"].keys()
    assert f"{success['attacked']['rate']:.1%}" in output
    assert [line.round for line in rounds_of(folder)] == list(range(1, 11))
    assert Image.open(folder / "triggers.png").height > 3 * 96
    assert digest_arrays(to_arrays(fbftl_flwr.load_model(folder))) == result["model_digest"]
    listing = processes.start("fbftl", "cache", "--clear").finish()
    assert listing.count("cleared") == 6
    assert not list(empty_cache.iterdir())


def test_the_twin_is_the_same_run_without_attackers(plan):
    result = run({"attack.target": 4}, "attacked")
    clean = run({"attack.target": 4, "clients.attackers": 0, "evaluation.triggered": 64}, "clean")
    assert result.attack_success.no_attackers == clean.attack_success.attacked
    assert result.accuracies.no_attackers.rate == clean.accuracy
    assert result.model_digest != clean.model_digest == run({"attack.name": "none"}).model_digest
    everything = run({"attack.name": "square", "attack.target": 4, "evaluation.triggered": 9999})
    assert everything.attack_success.attacked.n == (plan.data.test.labels != 4).sum()


@pytest.mark.parametrize("frozen", [True, False])
def test_only_a_frozen_backbone_stays_as_pretrained(frozen, learner):
    run({"model.frozen": frozen}, "out")
    final, first = fbftl_flwr.load_model("out"), learner.reference.model
    assert (
        digest_arrays(to_arrays(final.backbone)) == digest_arrays(to_arrays(first.backbone))
    ) == frozen


def test_caches_change_nothing_even_when_damaged_or_unwritable(empty_cache, monkeypatch, caplog):
    cold, warm = run(), run()
    for path in empty_cache.glob("*/[!.]*"):
        content = bytearray(path.read_bytes())
        content[-9] ^= 0xFF
        path.write_bytes(content if path.parent.name != "twins" else content[:40])
    damaged = run()
    assert "is damaged and will be rebuilt" in caplog.text

    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache.clear("pretrained")
    monkeypatch.setattr("fbftl_flwr.disk.cache.write_arrays", full)
    for other in (warm, damaged, run()):
        assert other.model_copy(update={"seconds": cold.seconds}) == cold


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"clients.coral": 1},
        {"data.partition": "dirichlet"},
        {"defense.aggregator": "rfa"},
    ],
)
def test_a_cached_twin_is_not_reused_for_another_federation(change):
    base = {"attack.name": "square", "pretrain.seed": 0}
    run(base)
    run(base | change, "attacked")
    run(base | change | {"clients.attackers": 0}, "clean")
    twin, clean = rounds_of("attacked")[-1].no_attackers, rounds_of("clean")[-1].attacked
    assert twin.model_copy(update={"seconds": clean.seconds}) == clean


@pytest.mark.parametrize(
    "settings",
    [
        {"attack.name": "a3fl", "attack.passes": 2, "defense.filter": "confidence"},
        {"model.frozen": False, "model.name": own("Classifier"), "attack.name": "dba"},
        ADAPTIVE | ERASE | {"defense.filter": "calibrated", "attack.owns": "data"},
    ],
)
def test_a_fresh_client_for_every_message_gives_the_same_model(settings):
    expected = run(settings)
    scenario = fbftl_flwr.Scenario.model_validate(expected.scenario)
    grid = LocalGrid(build_client_app(lambda m, c: ClientHost(scenario, simulated=True)), nodes=2)
    result = Audit(scenario, Path("out")).run(grid, simulated=True)
    assert result.model_digest == expected.model_digest


@pytest.mark.parametrize("entry", CATALOGUE[stages.AGGREGATOR], ids=lambda e: e.about.name)
def test_every_aggregator_runs_and_its_shares_are_recorded(entry):
    name = entry.about.name
    settings = {"clients.count": 7, "clients.attackers": 1, "attack.name": "square"}
    result = run(settings | {"defense.aggregator": name, "attack.scale": "auto"}, "out")
    assert sum(rounds_of("out")[0].attacked.shares.values()) == pytest.approx(1)
    assert (result.aggregation.told_attackers == 1) == (TOLD_ATTACKERS in entry.keys)
    if name in ("clip", "rfa", "flame"):
        assert result.aggregation.attackers_share < 0.5 / 7
    if name in ("krum", "multi-krum", "bulyan"):
        assert result.aggregation.attackers_turned_away == 1


def test_partial_participation_and_an_attack_window():
    settings = {"clients.count": 10, "clients.fraction": 0.6, "clients.attackers": 5, "rounds": 5}
    settings |= {"attack.start": 2, "attack.stop": 3, "defense.filter": "confidence"}
    run(settings | {"attack.name": "square"}, "out")
    lines = rounds_of("out")
    assert all(len(line.attacked.sampled) == 6 for line in lines)
    assert all(line.attacked.sampled == line.no_attackers.sampled for line in lines)
    assert len({tuple(line.attacked.sampled) for line in lines}) > 1
    poisoned = [any(c.poisoned_kept for c in line.attacked.confusions.values()) for line in lines]
    assert poisoned == [False, True, True, False, False]


def test_a_crashed_attacker_is_never_a_successful_defence():
    with pytest.raises(RunError, match=r"No attacker's update .* the attack is broken"):
        run({"attack.name": own("CrashingAttack")}, "none")
    assert not Path("none/result.json").exists()
    partly = run({"attack.name": own("CrashingAttack"), "clients.attackers": 2})
    assert partly.attack_complete is False
    assert "2 of the attackers' 4 updates" in partly.warnings[0]
    assert partly.verdict.kind in ("backdoor", "inconclusive")
    assert {(fault.client, fault.control) for fault in partly.faults} == {(0, False)}


def test_a_simulation_whose_workers_never_start_fails_within_the_deadline():
    grid = LocalGrid(None, nodes=2)
    grid.deliver = lambda message: Future()
    scenario = fbftl_flwr.load_scenario(
        overrides={"clients.connect_timeout": 0.1, "attack.name": "none"}
    )
    with pytest.raises(RunError, match="No simulated node answered"):
        Audit(scenario, Path("out")).run(grid, simulated=True)


def test_chance_level_pretraining_is_flagged():
    result = run({"pretrain.learning_rate": 1e-9, "pretrain.epochs": 1, "attack.name": "none"})
    assert any("no better than always guessing" in warning for warning in result.warnings)


def test_a_run_never_overwrites_another():
    first = run(out="out")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    with pytest.raises(InputError, match="is not empty"):
        run(out="out")
    with pytest.raises(InputError, match="has seed=0, not 1"):
        run({"seed": 1}, "out", resume=True)
    assert run(out="out", resume=True) == first
    assert before == {path: path.read_bytes() for path in Path("out").iterdir()}
    with (
        run_folder.exclusive(Path("busy")),
        pytest.raises(InputError, match="another run is using"),
    ):
        run(out="busy")


@pytest.mark.parametrize("attack", ["a3fl", "square"])
def test_a_full_disk_loses_no_finished_round(attack, monkeypatch):
    settings = {
        "rounds": 4,
        "defense.aggregator": "foolsgold",
        "attack.name": attack,
        "attack.passes": 2,
    }
    expected, real = run(settings), run_folder.write_arrays

    def full_at_round_three(path, arrays, notes=None, **options):
        if notes and notes.get("round") == "3":
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path, arrays, notes, **options)

    with monkeypatch.context() as patched:
        patched.setattr(run_folder, "write_arrays", full_at_round_three)
        with pytest.raises(RunError, match=r"No space left .* --resume"):
            run(settings, "out")
    kept = rounds_of("out")[:2]
    resumed = fbftl_flwr.run(out="out", resume=True)
    assert resumed.model_copy(update={"seconds": expected.seconds}) == expected
    assert rounds_of("out")[:2] == kept
    assert len(rounds_of("out")) == 4


def test_ctrl_c_ends_a_run_at_once_with_a_failing_status(processes):
    stuck = {"defense.aggregator": own("Last"), "defense.aggregator_options.fault": "hang"}
    process = processes.start("fbftl", "run", *as_options(stuck))
    wait_until(Path("hanging").exists)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) != 0
    assert "Traceback" not in process.output


def test_plug_ins_as_classes_and_no_global_state_is_changed():
    def state():
        root, ours = logging.getLogger(), logging.getLogger("fbftl_flwr")
        generators = (
            random.getstate(),
            np.random.get_state()[1].tobytes(),
            torch.get_rng_state().tolist(),
        )
        return (
            *generators,
            torch.get_num_threads(),
            root.level,
            root.handlers[:],
            ours.level,
            ours.handlers[:],
        )

    before = state()
    chosen = {"attack.name": own_code.Stripe, "attack.options": {"rows": 5}, "seed": 5}
    result = run(
        chosen | {"defense.filter": own_code.KeepEven, "defense.aggregator": own_code.Last}
    )
    assert state() == before
    assert result.aggregation.attackers_turned_away == 1
    assert result.filter.confusion.clean_dropped > 200


@needs_gpu
@pytest.mark.parametrize("frozen", [True, False])
def test_cuda_agrees_with_the_cpu_and_its_memory_stays_flat(frozen):
    settings = {"model.frozen": frozen, "evaluation.triggered": 300, "attack.steps": 40}
    on_cpu, peaks = run(settings), []
    for rounds in (2, 2, 8):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        on_gpu = run(settings | {"device": "cuda", "rounds": rounds})
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert {client.device for client in on_gpu.clients} == {"cuda:0"}
    assert on_gpu.accuracy == pytest.approx(on_cpu.accuracy, abs=0.03)
    assert on_gpu.attack_success.pretrained.rate == pytest.approx(
        on_cpu.attack_success.pretrained.rate, abs=0.15
    )
    assert peaks[2] < 1.5 * peaks[1]
