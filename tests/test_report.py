import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.images import pictures, write_folder
from support.scenarios import run

from fbftl_flwr import InputError, load_result
from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.report.finding import finding
from fbftl_flwr.report.formats import as_latex, as_markdown
from fbftl_flwr.report.page import write_report
from fbftl_flwr.report.runs import Run, group_runs
from fbftl_flwr.report.tables import Table
from fbftl_flwr.store.result import Controlled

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
    assert r"\textbackslash{}input\{x\} \$a\_b\$ \textbar{}" in as_latex(table)
    assert r"\<img src=x" in as_markdown(table)
    assert r"\| \[c\](d)" in as_markdown(table)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
@pytest.mark.parametrize("name", ["report.html", "filtered/report.html"])
def test_the_page_in_a_browser_at_phone_width(name, folder, tmp_path):
    shutil.copy(folder / name, "alone.html")
    Path("phone.html").write_text(
        """<iframe src="alone.html" width="375" onload="
        const page = this.contentDocument, all = css => [...page.querySelectorAll(css)];
        document.body.textContent = JSON.stringify({
            title: page.title,
            overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
            pictures: all('img').map(image => image.naturalWidth > 0),
            lines: all('.chart polyline').map(line => line.getTotalLength() > 0),
            headings: all('h2').map(heading => heading.textContent),
        })"></iframe>"""
    )
    command = [
        "chromium",
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
    ]
    command += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"]
    command += [f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    dom = subprocess.check_output(
        [*command, (tmp_path / "phone.html").as_uri()], text=True, timeout=120
    )
    seen = json.loads(re.search(r"<body>(.*)</body>", dom, re.S)[1])
    assert seen["title"].startswith("Backdoor audit")
    assert not seen["overflow"]
    assert set(seen["pictures"]) == set(seen["lines"]) == {True}
    assert {"Clients' shares by round", "Filter, all clients", "Triggers"} <= set(seen["headings"])


@pytest.fixture
def made(folder):
    """Makes a run with chosen counts out of 1,000; its controls succeed on 100."""
    real = load_result(folder / "plain")

    def make(aggregator, successes, correct=900, complete=True, adaptive=False, seed=0):
        def three(attacked, other):
            rates = [wilson(count, 1000) for count in (attacked, other, other)]
            return Controlled(attacked=rates[0], no_attackers=rates[1], pretrained=rates[2])

        scenario = real.scenario | {"defense": {"aggregator": aggregator}, "seed": seed}
        scenario["attack"] = scenario["attack"] | {"adaptive": adaptive}
        changes = {"attack_success": three(successes, 100), "accuracies": three(correct, correct)}
        changes |= {"scenario": scenario, "attack_complete": complete}
        return Run(aggregator, None, real.model_copy(update=changes), {})

    return make


def test_a_defence_that_fails_on_one_seed_does_not_look_safe(made):
    def seeds(aggregator, *counts):
        return [made(aggregator, count, seed=seed) for seed, count in enumerate(counts)]

    krum = seeds("krum", 100, 100, 940)
    (group,) = group_runs(krum)
    success = group.success()
    assert success.rate == pytest.approx(0.38)
    assert (success.low, success.high) == (wilson(100, 1000).low, wilson(940, 1000).high)
    assert "adds 28.0 points, clearly in 1 of 3 runs." in finding([group])[0]
    runs = [*seeds("mean", 950, 950, 950), *krum, *seeds("median", 450, 450, 450)]
    exposure, defence = finding(group_runs(runs))
    assert exposure.endswith("poisoning adds 85.0 points.")
    assert "The best defence, median, leaves 45.0%" in defence
    assert "no clear effect" in finding(group_runs(seeds("mean", 100, 110)))[0]
    assert "lowers it by 9.0 points." in finding(group_runs(seeds("mean", 10, 10)))[0]


def test_the_finding_names_the_best_affordable_defence_that_was_really_attacked(made):
    runs = [made("mean", 800), made("rlr", 0, 100), made("clip", 10, complete=False)]
    exposure, defence = finding(group_runs([*runs, made("median", 300, 880)]))
    assert re.search(r"80\.0% of 1,000 .* 10\.0% go there .* poisoning adds 70\.0 points", exposure)
    assert "median, leaves 30.0% and costs 2.0 points" in defence
    assert "No defence clearly" in finding(group_runs([runs[0], made("median", 790)]))[1]
    runs = [runs[0], made("median", 10), made("median", 600, adaptive=True), made("rfa", 200)]
    assert re.search(r"rfa, leaves 20\.0%.*no attacker adapted", finding(group_runs(runs))[1])
    assert re.search(r"median, leaves 60\.0%.*who knew it", finding(group_runs(runs[:3]))[1])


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
