"""A setting that nothing reads is named, and changes nothing else."""

import logging
from pathlib import Path

import pytest
from support.scenarios import run

from fbftl_flwr import load_scenario
from fbftl_flwr.report.groups import group_runs
from fbftl_flwr.report.runs import find_runs
from fbftl_flwr.report.summary import summarise
from fbftl_flwr.scenario.unread import ignored_settings
from fbftl_flwr.sweeps.grid import expand

SQUARE = {"attack.name": "square"}
SCRATCH = SQUARE | {"pretrain.epochs": 0}
# The scenario, and settings that it does not read.
CASES = [
    ({}, {"defense.clip_norm": 1, "data.alpha": 0.1, "defense.attackers": 1, "attack.size": 5}),
    ({}, {"attack.lpips_weight": 1, "attack.restarts": 2, "defense.robust_epochs": 1}),
    ({}, {"defense.confidence": 0.1, "defense.false_alarms": 0.2, "defense.kdk_k": 2}),
    (SQUARE, {"attack.tau": 0.2, "attack.passes": 1, "attack.options.rows": 1}),
    ({"attack.adaptive": True, "attack.adaptive_steps": 1}, {"attack.matching": "all-batch"}),
    ({"attack.name": "none"}, {"attack.scale": 3, "attack.target": 2, "clients.attackers": 2}),
    (SQUARE | {"data.public_from_test": 100}, {"data.public_share": 0.2}),
    (SCRATCH, {"pretrain.flip": True, "clients.coral": 9, "data.public_lacks": [1]}),
]


@pytest.mark.parametrize(("base", "unread"), CASES)
def test_it_is_named_and_really_changes_nothing(base, unread):
    plain, result = run(base), run(base | unread)
    assert set(result.ignored_settings) - set(plain.ignored_settings) == set(unread)
    assert (result.model_digest, result.attack_success) == (
        plain.model_digest,
        plain.attack_success,
    )


def test_the_terminal_and_the_page_name_it(caplog):
    caplog.set_level(logging.INFO)
    run({"defense.clip_norm": 1}, "out")
    for text in (caplog.text, summarise(Path("out")), Path("out/report.html").read_text()):
        assert "reads defense.clip_norm" in text
    assert not ignored_settings(load_scenario())
    assert not ignored_settings(
        load_scenario(overrides={"attack.name": "none", "clients.count": 50})
    )


def test_it_makes_no_new_cell_and_no_label():
    axes = {"defense.aggregator": ["mean", "clip"], "defense.clip_norm": [1, 2]}
    cells = expand({"sweep": axes | {"data.alpha": [0.1, 1]}})
    assert [cell.title for cell in cells] == [
        "defense.aggregator=mean",
        "defense.aggregator=clip, defense.clip_norm=1",
        "defense.aggregator=clip, defense.clip_norm=2",
    ]
    for number, (rule, norm) in enumerate([("median", 1), ("median", 2), ("clip", 1), ("clip", 2)]):
        settings = {"defense.aggregator": rule, "defense.clip_norm": norm, "data.alpha": norm}
        run(SQUARE | settings, f"runs/{number}")
    assert [(group.attack, group.defence) for group in group_runs(find_runs(Path("runs"))[0])] == [
        ("square", "median"),
        ("square", "clip, defense.clip_norm=1.0"),
        ("square", "clip, defense.clip_norm=2.0"),
    ]
