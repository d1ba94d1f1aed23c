"""Pre-training's checkpoints, the cache's limit, and resuming elsewhere."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from support.scenarios import run
from torch import nn

from fbftl_flwr import InputError
from fbftl_flwr.assembly.learned import LearnedDefences
from fbftl_flwr.assembly.pretraining import Pretrainer
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.hashing import digest_arrays, digest_of
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.runtime.compute import seeded_torch
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.training import checkpoints
from fbftl_flwr.training.pretrain import Schedule, fit

INPUTS = torch.rand(40, 6, generator=torch.Generator().manual_seed(0))
MEGABYTE = {"values": np.zeros(2**20, np.uint8)}


def two_trainings(key, killed_at=None):
    """As a defence does. Returns the model's digest and the steps that were computed."""
    steps = []

    def batch(positions, rng):
        if len(steps) == killed_at:
            raise KeyboardInterrupt
        steps.append(positions)
        return INPUTS[positions] + rng.normal()

    with seeded_torch(0):
        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    with checkpoints.checkpointing(key):
        for seed in (0, 1):
            fit(model, batch, torch.arange(40) % 2, Schedule(epochs=3, batch_size=10), seed)
    return digest_arrays(to_arrays(model)), len(steps)


@pytest.mark.parametrize("killed_at", [4, 6, 12, 19])
def test_killed_pretraining_goes_on_to_the_same_model(killed_at, empty_cache, monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    whole, steps = two_trainings(None)
    with pytest.raises(KeyboardInterrupt):
        two_trainings("ours", killed_at)
    assert two_trainings("another") == (whole, steps)
    assert two_trainings("ours") == (whole, steps - killed_at)
    assert not list(empty_cache.glob("pretrained/*.safetensors"))


def audit_that_uses(*names):
    with cache.released_afterwards():
        for name in names:
            cache.fetch("embeddings", digest_of(name), lambda: MEGABYTE)


def kept(names="abcdef"):
    return "".join(name for name in names if cache.entry("embeddings", digest_of(name)).exists())


@pytest.fixture
def three_megabytes(empty_cache, monkeypatch):
    monkeypatch.setenv("FBFTL_CACHE_GB", str(3.5 / 1024))
    return empty_cache


def test_the_cache_drops_what_was_used_longest_ago(three_megabytes):
    for age, name in enumerate("abc"):
        audit_that_uses(name)
        os.utime(cache.entry("embeddings", digest_of(name)), (age, age))
    audit_that_uses("a")
    audit_that_uses("d")
    assert kept() == "acd"
    audit_that_uses(*"bcdef")  # More than fits, and all of it needed.
    assert kept() == "bcdef"


def test_the_limit_counts_whole_entries_and_only_ours(three_megabytes):
    unpacked = cache.folder("data") / f"{digest_of('archive')}.unpacked" / "cats" / "1.png"
    theirs, download = cache.folder("data") / "mine.pt", cache.folder("downloads") / "svhn" / "x"
    for path in (unpacked, theirs, download):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(2**21))
    cache.mark_downloaded(download)
    audit_that_uses("a")
    assert unpacked.exists()
    audit_that_uses("b")
    assert (kept(), list(theirs.parent.iterdir()), download.exists()) == ("ab", [theirs], True)


def test_nothing_is_taken_from_another_process_while_it_lives(three_megabytes):
    audit_that_uses("a")
    key = digest_of("a")
    code = f"from fbftl_flwr.disk import cache; cache.load('embeddings', '{key}'); input('held\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as other:
        other.stdout.readline()
        os.utime(cache.entry("embeddings", key), (0, 0))
        for name in "bcd":
            audit_that_uses(name)
        while_alive = kept()
        other.kill()
    audit_that_uses("e")
    assert (while_alive[0], len(while_alive), "a" in kept()) == ("a", 3, False)
    assert not list(three_megabytes.glob(".in-use/*"))


@pytest.mark.parametrize("text", ["lots", "-1", "nan"])
def test_a_mistyped_limit_is_refused_before_any_work(text, empty_cache, monkeypatch):
    monkeypatch.setenv("FBFTL_CACHE_GB", text)
    with pytest.raises(InputError, match="FBFTL_CACHE_GB"):
        cache.fetch("embeddings", "key", lambda: pytest.fail("it computed"))


def test_a_run_resumes_where_pretraining_and_its_defence_would_now_differ(monkeypatch, tmp_path):
    """As on another device, or with an empty cache on a machine with other cores."""
    settings = {"attack.name": "square", "defense.filter": "calibrated", "rounds": 3}
    settings |= {"defense.detector_steps": 4, "pretrain.epochs": 2, "data.limit": 600}
    expected, save = run(settings), RunFolder.save_round

    def save_and_die(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(RunFolder, "save_round", save_and_die)
        run(settings, "out")
    monkeypatch.setenv("FBFTL_CACHE", str(tmp_path / "emptied"))
    for stage in ((Pretrainer, "arrays"), (LearnedDefences, "learn")):
        monkeypatch.setattr(*stage, lambda *_: pytest.fail("it was computed again"))
    assert run(settings, "out", resume=True).model_digest == expected.model_digest
    assert not list(tmp_path.glob("out/checkpoint*"))


def test_a_folder_does_not_keep_a_stage_that_other_code_or_data_made(tmp_path):
    folder = RunFolder(tmp_path)
    for origin, made, expected in (("a", 1, 1), ("a", 2, 1), ("b", 3, 3)):
        make = partial(dict, value=np.array(made))
        assert folder.kept("pretrained", {"code": origin}, make)["value"] == expected
