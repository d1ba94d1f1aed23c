"""Every setting changes the outcome: each method's, and each of the audit's own."""

from functools import cache

import pytest
from support.images import needs_weights
from support.scenarios import run

from fbftl_flwr.methods.catalogue import CATALOGUE, TOLD_ATTACKERS
from fbftl_flwr.models.perceptual import WEIGHTS_REPOSITORY
from fbftl_flwr.scenario.keys import FIELDS, OPERATIONAL
from fbftl_flwr.scenario.unread import METHOD_KEYS

BASE = {"rounds": 1, "clients.count": 8, "clients.attackers": 1, "attack.name": "square"}
BASE |= {"evaluation.triggered": 16, "pretrain.seed": 0}
# Budgets that keep a method quick. Where one is tested, it is compared with twice as much.
QUICK = {"attack.steps": 3, "attack.adaptive_steps": 4, "attack.passes": 2, "attack.restarts": 1}
QUICK |= {"defense.detector_steps": 10, "defense.robust_epochs": 1}
QUICK |= {"defense.witness_steps": 20, "defense.veto_grid": 2}
# Where half or twice the default would not do.
OTHER_VALUES = {
    "attack.images": 8,
    "attack.word": "mild",
    "attack.sentence": "mild today",
    "attack.restarts": 4,
    "attack.neurotoxin": 0.5,
    "attack.scale": "auto",
    "attack.strength": 0.7,
    "attack.against": "trimmed-mean",  # The default is the better of two forms, here Krum's.
    "defense.clip_norm": 0.01,
    "defense.noise": 0.01,
    "defense.clip_radius": 0.01,
    "defense.clip_iterations": 2,
    "defense.dnc_coordinates": 1,
    "defense.flare_images": 1,
    "defense.fldetector_window": 1,
    "defense.groups": 2,
    "defense.keep": 2,
    "defense.votes": 8,
    "defense.kdk_k": 5,
    "defense.kdk_epsilon": 0.2,
    "defense.confidence": 1.0,
    "defense.false_alarms": 0.5,
    "defense.veto_cost": 0.3,
    TOLD_ATTACKERS: 0,
}
# What else a setting needs in order to matter.
CONTEXTS = {
    # An adaptive attacker aims its poison at the filter's detector.
    ("calibrated", "defense.detector_steps"): {
        "attack.name": "fb-ftl",
        "attack.adaptive": True,
        "attack.adaptive_steps": 10,
    },
    ("confidence", "defense.confidence"): {"attack.owns": "data"},
    ("fb-ftl", "attack.restarts"): {"attack.target": 8, "attack.tau": 0.5},
    ("krum", TOLD_ATTACKERS): {"clients.attackers": 7, "clients.count": 17},
    ("fldetector", "defense.fldetector_window"): {"rounds": 4, "attack.start": 4},
    ("fang", "attack.against"): {"defense.aggregator": "krum"},
    ("tailored", "attack.refinements"): {"defense.aggregator": "krum"},
    ("flame", "defense.compare"): {"data.partition": "dirichlet"},
}
AUDIT = {
    "seed": 1,
    "rounds": 2,
    "data.limit": 900,
    "data.size": 24,
    "data.public_share": 0.4,
    "data.public_from_test": 200,
    "data.public_lacks": 3,
    "data.calibration": 50,
    "data.partition": "dirichlet",
    "data.alpha": ({"data.partition": "dirichlet"}, 5),
    "model.name": "lenet",
    "model.frozen": False,
    "model.head_layers": 1,
    "model.input_size": 24,
    "model.mean": [0.2],
    "model.std": [0.5],
    "model.lora_rank": 2,
    "model.lora_factors": ({"model.lora_rank": 2, "rounds": 2}, "both"),
    "model.lora_scale": ({"model.lora_rank": 2}, 3),
    "pretrain.epochs": 2,
    "pretrain.learning_rate": 0.05,
    "pretrain.batch_size": 128,
    "pretrain.shift": 0,
    "pretrain.flip": True,
    "pretrain.seed": 1,
    "clients.count": 4,
    "clients.attackers": 2,
    "clients.fraction": 0.5,
    "clients.training": "closed-form",
    "clients.epochs": 2,
    "clients.batch_size": 16,
    "clients.learning_rate": 0.05,
    "clients.momentum": 0.5,
    "clients.coral": 0,
    "attack.name": "cross",
    "attack.target": 1,
    "attack.source": 1,
    "attack.poison_rate": 0.1,
    "attack.owns": ({"defense.filter": "confidence"}, "data"),
    "attack.start": ({"rounds": 2}, 2),
    "attack.stop": ({"rounds": 2}, 1),
    "attack.adaptive": ({"attack.name": "fb-ftl"}, True),
    "attack.update": "tailored",
    "attack.knowledge": ({"attack.update": "ipm", "attack.name": "none"}, "own"),
    "defense.preaggregation": "nnm",
    "defense.pretraining": "kdk",
    "defense.filter": ({"attack.owns": "data"}, "confidence"),
    "defense.aggregator": "median",
    "defense.ensemble": "vote",
    "defense.repair": "fine-tune",
    "defense.inference": "erase",
    "evaluation.triggered": 8,
    "evaluation.holdout": 100,
    "evaluation.lpips": True,
}
# These name the user's files, code or columns, and are tested beside those.
NEED_FILES = {"data.source", "data.public", "model.weights", "app.model", "app.test", "app.config"}
NEED_FILES |= {"app.tokenizer"}
ON_TEXTS = ("attack.word", "attack.sentence", "model.lora_")


@cache
def outcome(settings):
    result = run(dict(settings))
    return (
        result.model_digest,
        result.accuracies,
        result.attack_success,
        result.trigger,
        result.filter,
    )


def frozen(settings):
    return tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in sorted(settings.items()))


def other_values(setting):
    if setting.key in OTHER_VALUES:
        return [OTHER_VALUES[setting.key]]
    if setting.choices:
        return [choice for choice in setting.choices if choice != setting.default]
    if setting.types == ["bool"]:
        return [not setting.default]
    return [
        2 * QUICK[setting.key]
        if setting.key in QUICK
        else type(setting.default)(setting.default / 2)
    ]


def case(name, base, key, value):
    lpips = "lpips" in f"{base} {key} {value}"
    marks = [needs_weights(WEIGHTS_REPOSITORY)] * lpips
    return pytest.param(base, key, value, id=f"{name}{key}={value}", marks=marks)


def cases():
    for stage, entries in CATALOGUE.items():
        for entry in entries:
            name, switch = entry.about.name, entry.about.switch
            chosen = {key: value for key, value in ((stage.key, name), (switch, True)) if key}
            chosen |= dict.fromkeys(entry.about.excludes, "none")
            for setting in entry.settings:
                base = chosen | {key: values[0] for key, values in setting.only_with.items()}
                base |= CONTEXTS.get((name, setting.key), {})
                for value in other_values(setting):
                    if value == "best" and not switch:  # Only the adaptive attacker takes it.
                        continue
                    yield case(f"{entry.path.rpartition(':')[2]}-", base, setting.key, value)
    for key, given in AUDIT.items():
        base, value = given if isinstance(given, tuple) else ({}, given)
        yield case("", base, key, value)


@pytest.mark.parametrize(("base", "key", "value"), list(cases()))
def test_the_setting_changes_the_outcome(base, key, value, request):
    texts = request.getfixturevalue("on_texts") if key.startswith(ON_TEXTS) else {}
    base = BASE | QUICK | texts | base
    assert outcome(frozen(base)) != outcome(frozen(base | {key: value}))


def test_no_key_is_left_out():
    rest = FIELDS.keys() - METHOD_KEYS - AUDIT.keys() - NEED_FILES - {*OPERATIONAL}
    assert [key for key in rest if not key.endswith(("options", "_column"))] == []
