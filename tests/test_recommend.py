"""`recommend`: its search on runs with chosen outcomes, and then on real ones."""

import json
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support.flower_apps import write_app
from support.results import made
from support.scenarios import as_options
from typer.testing import CliRunner

import fbftl_flwr
from fbftl_flwr import InputError, load_scenario
from fbftl_flwr.app_audit.project import Project
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.cli.main import app
from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.methods.catalogue import CATALOGUE
from fbftl_flwr.methods.stages import AGGREGATOR
from fbftl_flwr.recommending import search
from fbftl_flwr.recommending.candidates import NO_ATTACK, UNDEFENDED, single_defences
from fbftl_flwr.recommending.pasting import lines_to_paste
from fbftl_flwr.recommending.race import MARGIN
from fbftl_flwr.recommending.recommender import Recommender, Request
from fbftl_flwr.recommending.runner import TrialRunner
from fbftl_flwr.recommending.subject import Subject
from fbftl_flwr.recommending.trials import Pairing, Trial
from fbftl_flwr.recommending.workers import Workers
from fbftl_flwr.store.result import Certificate, Verdict
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.store.vote_proof import ClientsProof

SQUARE = {"attack.name": "square"}
RULES = ["median", "krum", "rfa", "clip", "flame", "dnc"]
template = cache(lambda successes, **options: made("mean", successes, **options))


def outcome(successes, unaided=None, certificate=None, **options):
    """A run's counts are out of 1,000."""
    finished = template(successes, **options)
    changes = {"certificate": certificate}
    if unaided:
        rates = finished.result.attack_success
        changes["attack_success"] = rates.model_copy(update={"no_attackers": wilson(unaided, 1000)})
    return replace(finished, result=finished.result.model_copy(update=changes))


class Scripted(TrialRunner):
    """`world` gives a run, or an error, for the names of an attack and a defence and a seed."""

    def run(self, choose, deadline):
        while time.monotonic() < deadline and (pairing := choose([])):
            attack, defence, seed = pairing
            run = self.workers(attack.name, defence.name, seed)
            if isinstance(run, Exception):
                self.trials[pairing] = Trial(pairing, None, str(run), isinstance(run, InputError))
                continue
            changes = {"scenario": run.result.scenario | {"seed": seed}}
            if attack.plain == NO_ATTACK and run.verdict.kind != "not-measured":
                changes |= {"attack_success": None, "verdict": Verdict(kind="no-attack", reason="")}
            result, folder = run.result.model_copy(update=changes), RunFolder(self.path / "run")
            self.trials[pairing] = Trial(pairing, replace(run, result=result, folder=folder))


def recommended(
    world, defences=RULES, attacks=("cross",), budget=100, most_lost=0.05, given=SQUARE
):
    subject = Subject(load_scenario(None, given))
    request = Request(time.monotonic(), budget, most_lost, attacks, defences, None)
    runners = [Scripted(subject, world, Path.cwd() / name, {}) for name in "ab"]
    return Recommender(subject, request, Path.cwd()).decide(*runners)


def where(**defences):
    """Each defence has one outcome whatever the attack. Any other does not help."""
    return lambda attack, defence, seed: defences.get(defence) or outcome(900)


def fates(result):
    return {entry.name: entry.fate for entry in result.defences}


@pytest.mark.parametrize("seed", range(4))
def test_it_finds_what_trying_everything_finds_in_fewer_runs(seed):
    triggered = [f"{a}{name}" for a in ("", "tailored ") for name in ("square", "cross")]
    triggered += ["cross, scale=auto", "square, scale=auto"]
    rng = np.random.default_rng(seed)
    table = {rule: {name: 20 * int(rng.integers(6, 35)) for name in triggered} for rule in RULES}
    result = recommended(
        lambda attack, rule, _: outcome(table.get(rule, {}).get(attack, 900)),
        attacks=("square", "cross"),
    )
    worst = {rule: max(row.values()) / 1000 for rule, row in table.items()}
    choice = result.choice
    assert worst[choice.defence] <= min(worst.values()) + MARGIN
    assert choice.defended.success.attacked.rate == worst[choice.defence]
    assert (result.kind, choice.seeds) == ("recommended", [1, 2])
    assert sum(entry.runs for entry in result.defences) < 0.75 * 7 * len(RULES)


@pytest.mark.parametrize(
    ("tempting", "fate"),
    [
        (outcome(0, complete=False), "could not be judged"),
        (fbftl_flwr.RunError("every attacker crashed"), "every attacker crashed"),
        (outcome(0, correct=100), "Nothing was measured"),
        (outcome(0, correct=800), "no better than not federating"),
        (outcome(0, attacked=100), "Dropped early"),
        (InputError("it needs images"), "does not apply: it needs images"),
    ],
)
def test_what_only_looks_safe_is_never_chosen(tempting, fate):
    result = recommended(where(krum=tempting, rfa=outcome(400)), ["krum", "rfa"], most_lost=0.2)
    assert result.choice.defence == "rfa"
    assert fate in fates(result)["krum"]
    alone = recommended(where(krum=tempting), ["krum"], most_lost=0.2)
    assert (alone.kind, alone.choice, alone.scenario) == ("nothing-helps", None, None)


def test_a_proof_stands_in_for_a_weakened_attack():
    bounds = {"attackers": 3, "accuracy": wilson(850, 1000), "success_bound": wilson(200, 1000)}
    proof = ClientsProof(
        **bounds, groups=9, failed_groups=[], adapted_triggers=False, curve=[bounds]
    )
    weakened = outcome(0, complete=False, certificate=Certificate(clients=proof))
    choice = recommended(where(vote=weakened), ["vote"]).choice
    assert choice.defended.success.attacked.rate == 0.2
    assert choice.defended.accuracy.attacked.rate == 0.85
    assert "against any 3 hostile clients" in choice.proven[0]


def test_the_attack_that_remains_is_also_run_with_no_defence():
    def world(attack, defence, seed):
        if "cross" in attack:
            return outcome(200 if seed else 990) if defence == UNDEFENDED.name else outcome(0)
        return outcome(700 if defence == UNDEFENDED.name else 300 + 50 * (attack == "square"))

    choice = recommended(world, ["median"]).choice
    assert choice.undefended.success.attack == choice.defended.success.attack == "square"
    assert choice.undefended.success.attacked.rate == 0.7


def test_the_limit_on_accuracy_decides():
    world = where(krum=outcome(0, correct=860), rfa=outcome(300))
    assert recommended(world).choice.accuracy_cost == pytest.approx(0.04)
    strict = recommended(world, most_lost=0.02)
    assert strict.choice.defence == "rfa" and "costs 4.0 points" in fates(strict)["krum"]


def test_a_choice_that_fails_on_a_fresh_seed_gives_way_to_the_next():
    def world(attack, defence, seed):
        return outcome({"krum": 900 if seed == 2 else 0, "rfa": 300}.get(defence, 900))

    result = recommended(world)
    assert (result.choice.defence, result.choice.seeds) == ("rfa", [3, 4])
    assert "did not clearly lower" in fates(result)["krum"]


def test_a_trigger_that_needs_no_poisoning_calls_for_a_defence_of_another_kind():
    def world(attack, defence, seed):
        if "cross" in attack:
            return outcome(120) if "veto" in defence else outcome(950, unaided=900)
        return outcome(150 if "median" in defence else 900)

    names = ["median", "krum", "veto"]
    assert recommended(world, names, budget=1000).choice.defence == "median + veto"
    hurried = recommended(world, names, budget=search.SLOW_SECONDS)
    assert (hurried.kind, hurried.choice.defence) == ("partial", "median")
    assert "still succeeds on 95.0%, and on 90.0% with no attackers" in hurried.remains[0]
    assert hurried.remains[-1].endswith("would try these defences in full: veto.")


def test_it_says_so_when_there_is_nothing_to_go_by():
    assert "no all-clear" in recommended(lambda *_: outcome(100)).reason
    assert recommended(where(krum=outcome(0)), budget=1e-9).kind == "out-of-time"
    assert recommended(lambda *_: outcome(0, correct=100)).kind == "not-measured"

    def failing(name, error):
        return lambda attack, *rest: error if name in attack else where(rfa=outcome(0))("", *rest)

    crash = fbftl_flwr.RunError("it crashed")
    assert recommended(failing("square", crash)).kind == "not-measured"
    assert "nothing is known of them: cross" in recommended(failing("cross", crash)).remains[-1]
    with pytest.raises(InputError, match="no such class"):
        recommended(failing("square", InputError("no such class")))
    assert recommended(failing("fb-ftl", InputError("needs images")), given={}).choice
    blind = recommended(failing("tailored", InputError("it cannot be copied")))
    assert "No attacker who knows the defence could run" in blind.remains[-1]


def test_only_what_suits_the_models_inputs_is_tried(on_texts):
    given = {key: value for key, value in on_texts.items() if key != "attack.name"}
    result = recommended(where(median=outcome(200)), ["median", "veto"], (), given=given)
    tried = {entry.name.partition(",")[0] for entry in result.attacks}
    assert {"rare-word", "sentence", "ipm"} <= tried and not {"fb-ftl", "square"} & tried
    assert "does not apply: defense.inference: veto needs images" in fates(result)["veto"]
    with pytest.raises(InputError, match="square needs images"):
        recommended(where(), given=on_texts | SQUARE)


def test_candidates_come_from_the_catalogue(monkeypatch):
    median = next(entry for entry in CATALOGUE[AGGREGATOR] if entry.about.name == "median")
    newcomer = median._replace(about=replace(median.about, name="newcomer"))
    monkeypatch.setitem(CATALOGUE, AGGREGATOR, [newcomer])
    slow = {defence.name: defence.slow for defence in single_defences(())}
    assert [slow[name] for name in ("newcomer", "vote", "veto", "kdk")] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "defence", [{"preaggregation": "nnm"}, {"aggregator": "deepsight"}], ids=str
)
def test_the_lines_to_paste_make_the_rule_that_was_measured(defence):
    from flwr.serverapp.strategy import FedAvg
    from torch import nn, randn, zeros
    from torch.utils.data import TensorDataset

    scenario = load_scenario(None, {"defense": {"aggregator": "krum"} | defence})
    names = {"strategy": FedAvg(), "network": nn.Linear(2, 2)}
    names["public"] = TensorDataset(randn(4, 2), zeros(4).long())
    exec(lines_to_paste(scenario), names)
    assert repr(names["strategy"].aggregator) == repr(Methods(scenario).aggregator)
    assert (names["strategy"].combiner.server is None) == ("preaggregation" in defence)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--budget soon", "such as 90s"),
        ("--budget 0", "above 0"),
        ("--max-accuracy-loss 5", "0.1 or 10%"),
        ("--defences median,krumm", "did you mean krum"),
        ("--set rounds=0", "neither is 0"),
    ],
)
def test_bad_input_is_refused_before_any_run(words, message):
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, ["recommend", *words.split()], catch_exceptions=False)
    assert not Path("runs").exists()


def test_a_real_scenario_gets_a_file_that_passes_its_own_gate():
    settings = {"attack.name": "square", "attack.scale": 5, "attack.refinements": 0}
    settings |= {"clients.count": 5, "clients.attackers": 1, "clients.batch_size": 32}
    words = "--attacks tailored --defences median --workers 1 --budget 1h --out out --json"
    done = CliRunner().invoke(app, ["recommend", *as_options(settings), *words.split()])
    result = json.loads(done.stdout)
    assert "Switch on median." in done.stderr
    searched, confirmed = (
        [fbftl_flwr.load_result(run).scenario for run in Path("out", part, "cells").iterdir()]
        for part in ("search", "confirmation")
    )
    assert {(own["seed"], own["evaluation"]["holdout"]) for own in searched} == {(0, 239)}
    assert {(own["seed"], own["evaluation"]["holdout"]) for own in confirmed} == {(1, 0), (2, 0)}
    limits = result["choice"]["requirements"]
    fbftl_flwr.run("out/recommended.toml", out="kept")
    assert all(check.passed for check in fbftl_flwr.check("kept", *limits))
    fbftl_flwr.run("out/recommended.toml", {"defense.aggregator": "mean"}, out="dropped")
    assert not all(check.passed for check in fbftl_flwr.check("dropped", *limits))
    assert 'href="search/report.html"' in Path("out/report.html").read_text()
    assert 'href="../report.html"' in Path("out/search/report.html").read_text()


def test_an_apps_trial_is_stopped_when_time_runs_out(tmp_path):
    project = Project.read(write_app(("task", "import time; time.sleep(3600)")))
    subject = Subject(project.scenario(None, {"attack.name": "square"}), project)
    runner = TrialRunner(subject, workers := Workers([{}]), tmp_path / "search", {})
    assert "only the aggregation" in runner.conflict(NO_ATTACK, single_defences(["vote"])[0])
    try:
        runner.run_all([Pairing(NO_ATTACK, UNDEFENDED, 0)], time.monotonic() + 0.2)
    finally:
        workers.close()
    assert not runner.trials and "time ran out" in (tmp_path / "search/sweep.json").read_text()
