import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.images import pictures, write_folder
from support.scenarios import PLUG_INS, own, run

from fbftl_flwr import InputError, run_sweep
from fbftl_flwr.report.formats import as_latex, as_markdown
from fbftl_flwr.report.page import SIGNATURES, write_report
from fbftl_flwr.report.tables import Table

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
        assert not re.search(f"{tmp_path.name}|{PLUG_INS.parent}|/srv|my files", path.read_text())
    page = Path("out/report.html").read_text()
    assert all(text in page for text in ("a/images", "b/images", "own_code.py:Stripe", "y.png"))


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
