"""Checks of the CUDA path, on the GPU if there is one and otherwise on a pretend one.

Run as `python -m support.gpu_checks`, in an empty folder. It prints a JSON line for each check.
With words after that, it runs only the checks whose names hold one.
"""

import json
import os
import pkgutil
import re
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch

import fbftl_flwr
from fbftl_flwr.assembly.model import build_learner
from fbftl_flwr.assembly.plan import make_plan
from fbftl_flwr.attacks import Backdoor, FbFtl
from fbftl_flwr.methods.catalogue import CATALOGUE
from fbftl_flwr.methods.stages import CHOSEN, FILTER, INFERENCE, PRETRAINING, inputs_needed
from fbftl_flwr.runtime.compute import map_batches, pick_device
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.scanning import inversion
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.training import checkpoints
from fbftl_flwr.training.pretrain import Schedule, pretrain
from support import pretend_cuda
from support.flower_apps import write_app
from support.scenarios import run
from support.tiny_models import save_bert, topic_texts, write_csv

PRETEND = not torch.cuda.is_available()

TINY = {"device": "cuda", "rounds": 1, "data.limit": 400, "pretrain.epochs": 2}
TINY |= {"clients.count": 7, "clients.attackers": 1, "evaluation.triggered": 8}
TINY |= {
    key: 1
    for entries in CATALOGUE.values()
    for entry in entries
    for key in entry.keys
    if re.search("steps|epochs|passes|refinements", key)
}
TINY |= {"defense.veto_cost": 0.2, "defense.veto_grid": 2, "defense.groups": 2}
NO_TRIGGER = {"attack.name": "none"}
OTHER_PATHS = [
    {"model.frozen": False, "attack.matching": "all-batch", "attack.neurotoxin": 0.5},
    {"defense.ensemble": "vote", "attack.matching": "all-image", "attack.poison_rate": 0.1},
    {"attack.adaptive": True, "attack.placement": "best", "defense.inference": "veto"},
]


@cache
def on_texts():
    return {
        "data.source": write_csv(Path("topics.csv").absolute(), topic_texts(140)),
        "model.name": save_bert(Path("encoder").absolute()),
    } | {stage.key: stage.off for stage in (PRETRAINING, FILTER, INFERENCE)}


def choosing(stage, entry):
    settings = {stage.key: entry.about.name}
    if entry.about.switch:
        settings[entry.about.switch] = True
    takes_texts = inputs_needed(pkgutil.resolve_name(entry.path), stage) == "texts"
    return settings | on_texts() if takes_texts else settings


def every_method():
    """Few scenarios that between them use each registered method."""
    waiting = [choosing(stage, entry) for stage in CHOSEN for entry in CATALOGUE[stage]]
    while waiting:
        settings = waiting.pop(0)
        for choice in list(waiting):
            with suppress(fbftl_flwr.InputError):
                if settings.keys().isdisjoint(choice):
                    fbftl_flwr.load_scenario(overrides=TINY | NO_TRIGGER | settings | choice)
                    settings |= choice
                    waiting.remove(choice)
        yield NO_TRIGGER | settings


def runs_on_the_gpu(settings):
    with patch("fbftl_flwr.server_app.audit.write_report"):  # Slow, and it holds no tensor.
        result = run(TINY | settings)
    assert not result.faults, result.faults  # A client's error does not end a run.
    assert {client.device for client in result.clients} == {"cuda:0"}


def a_misplaced_tensor_is_noticed():
    with suppress(RuntimeError):
        torch.ones(2, device="cuda") + torch.ones(2)
        raise AssertionError("it went unnoticed")


def from_an_empty_cache(settings, out=None, **options):
    with patch.dict(os.environ, FBFTL_CACHE=tempfile.mkdtemp(dir=".")):
        return run(TINY | settings, out, **options)


def a_run_repeats_exactly():
    settings = {"model.frozen": False, "attack.name": "square"}
    first, second = (from_an_empty_cache(settings) for _ in range(2))
    assert first.model_digest == second.model_digest
    assert torch.backends.cudnn.deterministic and torch.are_deterministic_algorithms_enabled()
    assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)


def a_run_resumes_on_the_cpu():
    with patch.object(RunFolder, "finish", side_effect=EOFError), suppress(EOFError):
        run(TINY, "stopped")
    before = RunFolder(Path("stopped")).read_rounds()[-1].attacked.accuracy.rate
    resumed = from_an_empty_cache({"device": "cpu"}, "stopped", resume=True)
    assert abs(resumed.accuracy - before) < 0.03


def triggers_do_not_depend_on_the_device():
    plan = make_plan(fbftl_flwr.load_scenario(overrides=TINY))
    for matching in ("head", "all-batch"):
        notes = []
        for device in ("cpu", "cuda"):
            scenario = plan.scenario.model_copy(update={"device": device})
            reference = build_learner(scenario, plan.pretrainer.model(), plan.data.public).reference
            backdoor = Backdoor(FbFtl(steps=1, matching=matching, placement="corner"), target=0)
            notes.append(backdoor.trigger(plan.data.test[:70], reference, seed=0).notes)
        # Other starting noise, or other batches, would give other losses.
        first, second = (own["first_loss"] for own in notes)
        assert (first - second).abs().mean() < 0.01 * first.std(), matching


def work_goes_on_when_memory_runs_out():
    device, tried = pick_device("cuda"), []
    share = int(0.4 * torch.cuda.mem_get_info(device)[0])

    def hungry(span):
        tried.append(span.stop - span.start)
        torch.empty(tried[-1] * share, dtype=torch.uint8, device=device)
        return list(range(span.start, span.stop))

    with patch.dict("fbftl_flwr.runtime.compute._joined", clear=True):
        done = map_batches(hungry, spans(9, 1), device, "")
    assert done == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]
    assert tried[0] > 2


def pretraining_does_not_wait_in_its_steps():
    plan, waits = make_plan(fbftl_flwr.load_scenario(overrides=TINY)), []
    for batch_size in (100, 20):
        model = plan.pretrainer.model()
        pretend_cuda.waits.clear()
        pretrain(model, plan.data.public, Schedule(epochs=1, batch_size=batch_size, flip=True))
        waits.append(pretend_cuda.waits.total())
    assert 0 < waits[0] == waits[1], pretend_cuda.waits


def pretraining_saves_checkpoints():
    with patch.object(checkpoints, "SECONDS_BETWEEN", 0):
        assert from_an_empty_cache({}).model_digest == run(TINY).model_digest


def a_scan_runs():
    run(TINY, "scanned")
    with patch.object(inversion, "STEPS", 12):
        fbftl_flwr.scan("scanned", {"device": "cuda"}, out="scan")


def an_app_is_audited():
    settings = {"clients.count": 2, "clients.attackers": 1, "app.config.num-rounds": 1}
    settings |= {"device": "cuda", "attack.name": "square", "app.config.epochs": 1}
    assert fbftl_flwr.audit(write_app(), None, settings, out="audited").app.poisoned_trained_on


def checks():
    adapters = on_texts() | {"attack.name": "rare-word", "model.lora_rank": 2}
    for settings in (*every_method(), *OTHER_PATHS, adapters):
        named = [f"{key}={Path(str(own)).name}" for key, own in settings.items() if own != "none"]
        yield " ".join(named), partial(runs_on_the_gpu, settings)
    for check in (
        a_misplaced_tensor_is_noticed,
        a_run_repeats_exactly,
        a_run_resumes_on_the_cpu,
        triggers_do_not_depend_on_the_device,
        work_goes_on_when_memory_runs_out,
        pretraining_saves_checkpoints,
        a_scan_runs,
        an_app_is_audited,
        *[pretraining_does_not_wait_in_its_steps] * PRETEND,  # Only that one counts them.
    ):
        yield check.__name__.replace("_", " "), check


def main():
    if PRETEND:
        pretend_cuda.install()
    for name, check in checks():
        if not re.search("|".join(sys.argv[1:]), name):
            continue
        started, problem = time.perf_counter(), None
        try:
            check()
        except Exception:
            problem = traceback.format_exc()
        seconds = round(time.perf_counter() - started, 2)
        print(json.dumps({"check": name, "seconds": seconds, "problem": problem}), flush=True)


if __name__ == "__main__":
    main()
