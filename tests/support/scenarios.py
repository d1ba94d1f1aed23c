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
