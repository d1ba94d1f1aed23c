"""Small runs."""

import json
import tempfile
from pathlib import Path

import fbftl_flwr

SMALL = {
    "device": "cpu",
    "rounds": 2,
    "clients.count": 3,
    "attack.steps": 5,
    "evaluation.triggered": 64,
}
ERASE = {"defense.inference": "erase", "defense.detector_steps": 150}
ADAPTIVE = {"attack.adaptive": True, "attack.adaptive_steps": 5}
ADAPTIVE |= {"attack.poison_rate": 0.1}
POSTER = {"attack.name": "cross", "attack.source": 5, "attack.target": 7, "attack.poison_rate": 1}
POSTER |= {"attack.owns": "data", "clients.attackers": 2, "model.frozen": False, "rounds": 4}
POSTER |= {"clients.epochs": 3, "clients.batch_size": 32}
PLUG_INS = Path(__file__).with_name("own_code.py")


def run(settings=None, out=None, **options):
    out = out or Path(tempfile.mkdtemp(dir="."))
    return fbftl_flwr.run(overrides=SMALL | (settings or {}), out=out, **options)


def as_options(settings):
    pairs = (SMALL | settings).items()
    return [word for key, value in pairs for word in ("--set", f"{key}={json.dumps(value)}")]


def as_run_config(settings):
    return " ".join(f"{key}={json.dumps(value)}" for key, value in (SMALL | settings).items())


def own(name):
    return f"{PLUG_INS}:{name}"
