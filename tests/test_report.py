import base64
import csv
import html
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support.images import pictures, write_folder
from support.results import made
from support.scenarios import PLUG_INS, own, run
from typer.testing import CliRunner

from fbftl_flwr import InputError, load_scenario, run_sweep
from fbftl_flwr.cli.main import app
from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.report.blocks import Table
from fbftl_flwr.report.charts.proofs import proof_charts
from fbftl_flwr.report.charts.rendering import as_file
from fbftl_flwr.report.comparison_tables import proofs_table
from fbftl_flwr.report.formats import as_markdown
from fbftl_flwr.report.groups import group_runs
from fbftl_flwr.report.latex import as_latex
from fbftl_flwr.report.page import write_report
from fbftl_flwr.report.sweep_page import sweep_page
from fbftl_flwr.report.tables import proof_tables
from fbftl_flwr.report.writing import SIGNATURES, write_page
from fbftl_flwr.scenario.loading import parse_overrides
from fbftl_flwr.store.patch_proof import PatchProof
from fbftl_flwr.store.result import Certificate
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.store.vote_proof import ClientBounds, ClientsProof

HOSTILE = '=1+1 <img src=x onerror="document.title=7"> \\input{x} $a_b$ | [c](d)'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two runs that differ in their defence, with a class name that tries to be code."""
    root = tmp_path_factory.mktemp("report")
    images, labels = pictures(20)
    write_folder(root / "images", images, [HOSTILE if y == "red" else y for y in labels])
    settings = {"data.source": root / "images", "attack.target": HOSTILE, "attack.owns": "data"}
    run(settings, root / "runs" / "plain")
    run(settings | {"defense.filter": "confidence"}, root / "runs" / "filtered")
    write_report(root / "runs")
    return root / "runs"


def test_users_text_stays_text(folder):
    page = (folder / "report.html").read_text()
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page
    with (folder / "results.csv").open(encoding="utf-8-sig") as stream:
        rows = list(csv.DictReader(stream))
    assert [row["target"] for row in rows] == [f"'{HOSTILE}"] * 2
    assert (
        float(rows[1]["accuracy"])
        == json.loads((folder / "plain/result.json").read_text())["accuracy"]
    )
    table = Table("T", ["a"], [[HOSTILE]], "c")
    assert r"\textbackslash{}input\{x\} \$a\_b\$ \textbar{}" in as_latex([table])
    assert r"\<img src=x" in as_markdown(table)
    assert r"\| \[c\](d)" in as_markdown(table)


def test_no_report_holds_an_absolute_path(tmp_path):
    for place in ("my files/a", "my files/b"):
        write_folder(tmp_path / place / "images", *pictures(20))
    grid = {"attack.name": own("Stripe"), "defense.aggregator": own("Last"), "rounds": 1}
    grid["sweep"] = {"data.source": [str(tmp_path / f"my files/{name}/images") for name in "ab"]}
    run_sweep(grid | {"clients.count": 3}, out="out", workers=1)
    index = json.loads(Path("out/sweep.json").read_text())
    error = f"cannot read '{tmp_path}/my files/a/x.png' or /srv/keys/y.png"
    index["cells"].append({"folder": "cells/failed", "error": error})
    Path("out/sweep.json").write_text(json.dumps(index))
    write_report(Path("out"))
    reports = [path for name in SIGNATURES for path in Path("out").rglob(name)]
    assert len(reports) == 12
    for path in reports:
        text = path.read_text()
        for offered in re.findall(r"octet-stream;base64,([^\"]*)", text):
            text += base64.b64decode(offered).decode()
        assert not re.search(f"{tmp_path.name}|{PLUG_INS.parent}|/srv|my files", text)
    page = Path("out/report.html").read_text()
    assert all(text in page for text in ("a/images", "b/images", "Stripe", "y.png"))
    assert "own_code.py:Stripe" in next(Path("out/cells").glob("*/report.html")).read_text()


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_report_never_replaces_a_users_file(name, folder):
    shutil.copytree(folder, "copy")
    write_report(Path("copy"))
    Path("copy", name).write_text("run,my own notes")
    with pytest.raises(InputError, match=f"{name} was not written by fbftl"):
        write_report(Path("copy"))
    assert Path("copy", name).read_text() == "run,my own notes"


def test_a_folder_without_results_or_with_damaged_ones_gets_a_message(tmp_path):
    with pytest.raises(InputError, match="holds no finished run"):
        write_report(tmp_path)
    for content, message in (
        ("{", "damaged"),
        ('{"format": 99}', "upgrade"),
        ("{}", "not a result"),
    ):
        Path("result.json").write_text(content)
        with pytest.raises(InputError, match=message):
            write_report(tmp_path)


def test_the_command_and_both_scenario_files_repeat_a_run(folder, monkeypatch):
    page, stored = (folder / "filtered/report.html").read_text(), folder / "filtered/scenario.json"
    wanted = load_scenario(stored)
    assert wanted.model_dump(mode="json") == json.loads(stored.read_text())
    command, toml = map(html.unescape, re.findall(r"<pre>(.*?)</pre>", page, re.S))
    words = shlex.split(command.replace("\\\n", ""))
    monkeypatch.chdir(folder.parent)
    assert words[:2] == ["fbftl", "run"]
    assert load_scenario(None, parse_overrides(words[3::2])) == wanted
    Path("scenario.toml").write_text(toml)
    assert load_scenario("scenario.toml") == wanted


@pytest.mark.parametrize(("text", "cause"), [("[1]", "no table"), ('{"seed": 1,}', "line 1")])
def test_other_json_is_refused_with_its_cause(text, cause):
    Path("mine.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_scenario("mine.json")


def test_figures_and_pages_without_samples(folder):
    shutil.copytree(folder, "copy")
    sample = base64.b64encode(Path("copy/plain/triggers.png").read_bytes()).decode()
    assert sample in Path("copy/plain/report.html").read_text()
    words = ["report", "copy", "--no-images", "--figures", "pdf", "--figures", "svg"]
    CliRunner().invoke(app, words, catch_exceptions=False)
    for page in Path("copy").rglob("report.html"):
        assert "<img" not in page.read_text()
    for name in ("attack-success-by-attack-and-defence", "attack-success-by-round-fb-ftl"):
        pdf = Path(f"copy/figures/{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
        assert "confidence" in Path(f"copy/figures/{name}.svg").read_text()
    (own := Path(f"copy/figures/{name}.svg")).write_text("<svg/>")
    with pytest.raises(InputError, match="was not written by fbftl"):
        write_report(Path("copy"), figures=["svg"])
    assert own.read_text() == "<svg/>"


def test_proofs_have_charts_and_tables():
    bounds = [
        ClientBounds(attackers=n, accuracy=wilson(90 - 40 * n, 100), success_bound=wilson(n, 4))
        for n in range(3)
    ]
    vote = ClientsProof(
        **dict(bounds[1]), groups=5, failed_groups=[], adapted_triggers=False, curve=bounds
    )
    unset = dict.fromkeys(("success_bound", "within_patch", "mask_bound"))
    patch = PatchProof.model_construct(
        **unset, side=8, mean_bound=wilson(3, 100), worst_bound=wilson(9, 100)
    )
    proven = made("mean", 20).result.model_copy(
        update={"certificate": Certificate(clients=vote, patch=patch)}
    )
    by_clients, by_case = proof_charts(proven)
    assert by_clients.readings.cells[0][1] == "Accuracy at least 50.0%\nSuccess at most 25.0%"
    assert [row[0][:4] for row in by_case.readings.cells] == ["3.0%", "9.0%", "2.0%"]
    assert b"Hostile clients" in as_file(by_clients, "svg", "")
    assert b"This attack, measured" in as_file(by_case, "svg", "")
    assert [table.rows[1][-1][:4] for table in proof_tables(proven)] == ["25.0", "9.0%"]


def test_no_setting_is_dropped_from_a_large_sweep(tmp_path):
    runs = [
        replace(made("mean", 200 + n, attack__tau=n / 100), folder=RunFolder(tmp_path / str(n)))
        for n in range(1, 46)
    ]
    page = write_page(tmp_path, sweep_page(tmp_path, runs, []), samples=True).read_text()
    for n in range(1, 46):
        assert f'href="{n}/report.html"' in page
        assert f"tau={n / 100} & no defence & 1,000 & {20 + n / 10:.1f}" in (
            Path("tables.tex").read_text()
        )


def test_a_sweep_shows_the_bound_for_real_masks_beside_the_squares():
    patch = PatchProof.model_construct(
        side=8, success_bound=wilson(9, 100), mask_bound=wilson(80, 100)
    )
    run = made("mean", 700)
    proven = run.result.model_copy(update={"certificate": Certificate(patch=patch)})
    rows = proofs_table(group_runs([replace(run, result=proven)])).rows
    assert [row[2:4] for row in rows] == [
        ["any 8x8 patch", "9.0%"],
        ["anything in this attack's masks", "80.0%"],
    ]


def test_other_processes_write_the_same_pages_and_name_those_that_stay(folder, monkeypatch, caplog):
    shutil.copytree(folder, "copy")
    write_report(Path("copy"), samples=False, every_run=True)
    expected = (page := Path("copy/plain/report.html")).read_text()
    page.unlink()
    Path("copy/filtered/report.html").write_text("My own page")
    monkeypatch.setattr("fbftl_flwr.report.page.PAGES_A_PROCESS", 1)
    monkeypatch.setattr("fbftl_flwr.report.page.core_count", lambda: 2)
    monkeypatch.setattr("fbftl_flwr.report.page.run_page", None)  # Only in this process.
    write_report(Path("copy"), samples=False, every_run=True)
    assert page.read_text() == expected
    assert "filtered stays as it was" in caplog.text
