import subprocess
import sys
from pathlib import Path

import pytest
from support.scenarios import own, run

from fbftl_flwr import InputError, Scenario, load_scenario
from fbftl_flwr.scenario.loading import from_run_config, parse_overrides


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("atack.name=square", "atack.name: unknown key; did you mean attack.name?"),
        ("tau=0.5", "tau: unknown key; did you mean attack.tau?"),
        ("attack=square", "attack: this is a section"),
        ("attack.name=sqare", "attack.name: 'sqare' is unknown; did you mean square?"),
        ("attack.tau=1.5", "attack.tau: must be less than 1"),
        ("attack.tau=nan", "attack.tau: must be a finite number"),
        ("rounds=true", "rounds: true and false"),
        ("rounds=ten", "rounds: must be a valid integer"),
        ("rounds=1000000", "rounds: must be less than or equal to 100000"),
        ("clients.count=1000000", "clients.count: must be less than or equal"),
        ("data.size=5000", "data.size: must be less than or equal"),
        ("clients.attackers=11", "clients.attackers: 11 is more than"),
        ("defense.aggregator=bulyan", "defense.aggregator: bulyan needs 15 clients"),
        ("data.source=/no/such/folder", "data.source: /no/such/folder does not exist"),
        ("data.source=cifar-10", "did you mean cifar10?"),
        ("model.weights=absent.pt", "model.weights: there is no file"),
        ("pretrain.epochs=0", "pretrain.epochs: 0 leaves no .* attack.name=fb-ftl"),
        ("attack.start=99", "attack.start: 99 is after the last round"),
        ("defense.inference=blur", "defense.inference: 'blur' is unknown"),
        ("rounds", "expected KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(InputError, match=message):
        load_scenario(overrides=parse_overrides([assignment]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attack.target": 10}, "attack.target: 10 is not an index"),
        ({"attack.target": "cat"}, "attack.target: there is no class 'cat'"),
        ({"attack.source": "0"}, "attack.source: it must differ"),
        ({"clients.count": 800}, "clients.count: 800 clients, but only 719"),
        ({"device": "cuda:99"}, "device: cuda:99 was asked for"),
        ({"data.public_from_test": 359}, "data.public_from_test: 359 leaves none"),
        ({"data.partition": "natural"}, "data.partition: natural needs"),
        ({"data.partition": "dirichlet", "clients.count": 700}, "data.alpha: 0.5 leaves some"),
        ({"defense.pretraining": "kdk", "defense.kdk_epsilon": 0.9}, "defense.kdk_epsilon"),
        ({"data.calibration": 718}, "data.calibration: 718 leaves too few"),
        ({"attack.adaptive": True, "attack.name": "square"}, "attack.adaptive: only fb-ftl"),
        ({"defense.inference": "erase", "defense.detector_steps": 0}, "needs a trained detector"),
        ({"attack.name": "no_module:Attack"}, "attack.name: cannot import"),
        (
            {"attack.name": own("Stripe"), "attack.options.rws": 1},
            "attack.name: cannot create.*rws",
        ),
        ({"defense.filter": own("Stripe")}, "defense.filter: .* has no `keep` method"),
    ],
)
def test_what_needs_the_data_is_still_refused_before_training(settings, message, empty_cache):
    with pytest.raises(InputError, match=message):
        run(settings, out="out")
    assert not Path("out").exists()
    assert not (empty_cache / "pretrained").exists()


def test_every_problem_comes_at_once():
    with pytest.raises(InputError) as error:
        load_scenario(overrides={"round": 3, "seed": -1, "attack.tau": 2})
    assert [line.split(":")[0] for line in str(error.value).splitlines()] == [
        "round",
        "seed",
        "attack.tau",
    ]


def test_the_three_ways_to_set_a_key_agree():
    Path("s.toml").write_bytes(
        b'\xef\xbb\xbfrounds = "3"\r\n[attack]\r\nname = "Square"\r\ntau = 0.5'
    )
    expected = Scenario(rounds=3, attack={"name": "square", "tau": 0.5})
    overrides = parse_overrides(["rounds=3", "attack.name=square", "attack.tau = 0.5"])
    assert load_scenario("s.toml") == load_scenario(overrides=overrides) == expected
    assert from_run_config({"scenario": "s.toml", "seed": "", "out": "x"}) == expected
    assert from_run_config(overrides) == load_scenario(expected) == expected


def test_paths_in_a_file_start_from_that_file(tmp_path):
    (tmp_path / "project" / "images").mkdir(parents=True)
    (tmp_path / "project" / "mine.py").touch()
    Path("project/s.toml").write_text('data.source = "images"\nattack.name = "mine:Attack"')
    scenario = load_scenario("project/s.toml")
    assert scenario.data.source == str(tmp_path / "project" / "images")
    assert scenario.attack.name == f"{tmp_path}/project/mine.py:Attack"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name = square", "not valid TOML.*line 1"),
        ("rounds = 3".encode("utf-16"), "not UTF-8"),
        (b"[sweep]\nseed = [0]", "run it with `fbftl sweep`"),
        (b'"attack.tau" = 0.5\n[attack]\ntau = 0.6', "attack.tau is set twice"),
        ("rounds =\u00a03".encode(), r"rounds =\\xa03"),
        (b"\n", "is empty"),
        (b"#" * 2**21, "past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(content, message):
    Path("s.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_scenario("s.toml")


def test_choices_ignore_case():
    assert load_scenario(overrides={"attack.owns": "Data"}).attack.owns == "data"


def test_attackers_default_to_three_in_ten():
    counts = [Scenario(clients={"count": count}).clients.attackers for count in (2, 3, 10, 100)]
    assert counts == [1, 1, 3, 30]


def test_rejecting_a_scenario_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fbftl_flwr", "run", "--set", "round=1"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    *imports, message = finished.stderr.splitlines()
    assert (finished.returncode, message) == (2, "Error: round: unknown key; did you mean rounds?")
    assert not {line.split("|")[-1].strip() for line in imports} & {"torch", "flwr", "ray"}
