"""The pages in a real browser."""

import base64
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.browser import chromium, needs_chromium
from support.scenarios import SMALL, run

from fbftl_flwr.report.page import write_report
from fbftl_flwr.store.sweep_folder import CellEntry, write_index

pytestmark = needs_chromium

HOSTILE = "</script><img src=x onerror=document.title=7> $a_b$ #1?"
WINDOW = {"attack.name": "square", "attack.scale": 4, "attack.start": 2, "attack.stop": 3}
WINDOW |= {"rounds": 4, "clients.count": 8, "clients.attackers": 2, "clients.fraction": 0.875}
CLIENTS, ROUNDS = 60, 70
STRIPS = '[aria-label="Clients\' shares by round"] image'


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root, rules = tmp_path_factory.mktemp("sweep"), {"Plain": "mean", HOSTILE: "multi-krum"}
    labelled = {"attack": ["attack.name"], "rule": ["defense.aggregator"]}
    cells = [
        CellEntry(
            folder=f"cells/{rule} #", labels={"attack": "Dot", "rule": name}, labelled=labelled
        )
        for name, rule in rules.items()
    ]
    write_index(root, cells)
    for cell, rule in zip(cells, rules.values(), strict=True):
        run(WINDOW | {"defense.aggregator": rule}, root / cell.folder)
    return write_report(root)


@pytest.fixture(scope="module")
def krum(sweep):
    return sweep.parent / "cells/multi-krum #/report.html"


@pytest.fixture(scope="module")
def large(krum, tmp_path_factory):
    """That run, with the log of a larger federation."""
    folder = Path(shutil.copytree(krum.parent, tmp_path_factory.mktemp("large") / "run"))
    result, line = json.loads((folder / "result.json").read_text()), rounds_of(krum)[0]
    result["scenario"]["rounds"] = ROUNDS
    result["clients"] = [
        {"partition": n, "role": "attacker" if n < 9 else "honest"} for n in range(CLIENTS)
    ]
    (folder / "result.json").write_text(json.dumps(result))
    rng = np.random.default_rng(0)
    with (folder / "rounds.jsonl").open("w") as stream:
        for number in range(1, ROUNDS + 1):
            failed, *present = rng.choice(CLIENTS, 50, replace=False).tolist()
            weights = rng.integers(0, 4, len(present))
            line["attacked"]["shares"] = dict(zip(present, weights / weights.sum(), strict=True))
            line["attacked"]["failed"] = {failed: "crashed"}
            print(json.dumps(line | {"round": number}), file=stream)
    return write_report(folder)


def rounds_of(page):
    return list(map(json.loads, page.with_name("rounds.jsonl").read_text().splitlines()))


def test_links_go_both_ways_and_labels_are_used_and_stay_text(tab, sweep):
    tab.open(sweep)
    for name in ("Plain", HOSTILE):
        text = tab.value("document.body.innerText")
        assert not re.search(r"square|krum|told f|attack=|rule=", text)
        assert tab.value("all('img').length") == 0
        tab.follow(f"Dot against {name}")
        assert tab.value("document.title") == f"Backdoor audit: Dot, {name}"
        assert not tab.seen("Log.entryAdded") + tab.seen("Runtime.exceptionThrown")
        tab.follow("Compare with the other runs")
        assert tab.value("location.href") == sweep.as_uri()


def test_a_page_that_is_sent_alone_still_offers_its_files(tab, krum):
    tab.open(Path(shutil.copy(krum, "alone.html")))
    asked = {event["request"]["url"][:5] for event in tab.seen("Network.requestWillBeSent")[1:]}
    assert asked == {"data:"}
    offered = dict(tab.value("all('a[download]').map(a => [a.download, a.href.split(',')[1]])"))
    for name in ("results.csv", "tables.md", "tables.tex"):
        assert base64.b64decode(offered[name]) == krum.with_name(name).read_bytes()
    assert f"steps = {SMALL['attack.steps']}" in base64.b64decode(offered["scenario.toml"]).decode()


def test_a_tooltip_gives_the_values_of_the_round_whose_tick_is_under_it(tab, sweep):
    page = sweep.parent / "cells/mean #/report.html"
    tab.open(page)
    chart = '[aria-label="Attack success by round"]'
    _, top, _, height = tab.box(chart)
    labels = dict(
        tab.value(
            f"all('{chart} text').reverse().map(t => [t.textContent, t.getBoundingClientRect().x])"
        )
    )
    assert {"Round", "Attack success (%)", "100", "Rounds of attack"} <= labels.keys()
    rates = [line["attacked"]["success"]["rate"] for line in rounds_of(page)]
    for number, rate in enumerate(rates, start=1):
        shown = tab.tooltip_at(labels[str(number)] + 3, top + height / 2)
        window = ", under attack" * (number in (2, 3))
        assert shown.startswith(f"Round {number}{window}\nAttacked: {rate:.1%} (")
    assert tab.tooltip_at(1, 1) is None
    text = tab.value("document.body.innerText")
    assert max(rates) > rates[-1]
    assert re.search(rf"peaked at {max(rates):.1%} .* and was {rates[-1]:.1%} .* at the end", text)
    assert "The attack ran in rounds 2 to 3 of 4" in text


def test_a_heat_maps_tooltip_names_the_cell_under_it(tab, sweep, krum):
    tab.open(sweep)
    chart = '[aria-label="Accuracy by attack and defence"]'
    tab.box(chart)
    rate = rounds_of(krum)[-1]["attacked"]["accuracy"]["rate"]
    cell = f"all('{chart} text').findLast(t => t.textContent == '{100 * rate:.1f}')"
    box = tab.value(f"{cell}.getBoundingClientRect().toJSON()")
    assert tab.tooltip_at(box["x"], box["y"]).startswith(f"{HOSTILE}\nDot\nAccuracy: {rate:.1%}")


def expected_strips(page, clients, attackers):
    """What the log says of each client in each round; a share is a multiple of an equal one."""
    for column, line in enumerate(rounds_of(page)):
        shares, failed = line["attacked"]["shares"], line["attacked"]["failed"]
        for client in range(clients):
            share = shares.get(str(client))
            kind = "Fault" if str(client) in failed else "No update"
            if share is not None:
                kind = ("attacker" if client < attackers else "honest") if share else "Turned away"
            yield client, column, kind, (share or 0) * len(shares)


def seen_as(pixel):
    red, green, blue = pixel
    if max(pixel) - min(pixel) < 10:
        return "No update" if red > 127 else "Turned away"
    return "Fault" if green < min(red, blue) else "attacker" if red > blue else "honest"


@pytest.mark.parametrize("look", [{}, {"scheme": "dark"}, {"media": "print"}], ids=str)
def test_the_strips_show_every_client_and_round_as_the_log_has_them(look, tab, large, krum):
    for page, clients, attackers, rounds in ((large, CLIENTS, 9, ROUNDS), (krum, 8, 2, 4)):
        tab.open(page, **look)
        left, top, width, height = tab.box(STRIPS)
        screen, kinds, darkness = tab.screenshot(), set(), []
        for n, (row, column, kind, share) in enumerate(expected_strips(page, clients, attackers)):
            x, y = left + width * (column + 0.5) / rounds, top + height * (row + 0.5) / clients
            pixel = screen.getpixel((x, y))
            assert seen_as(pixel) == kind
            kinds.add(kind)
            darkness += [(share, -sum(pixel))] * (kind == "honest")
            if not look and (page == krum or n % 211 == 0):
                reading = f"{share:.3g} times an equal share" if share else kind
                assert re.fullmatch(
                    rf"Client {row}, \w+\nRound {column + 1}\n{reading}", tab.tooltip_at(x, y)
                )
        assert {"Turned away", "No update", "honest"} <= kinds
        assert [d for _, d in sorted(darkness)] == sorted(d for _, d in darkness)


def test_turned_away_says_which_rounds_it_covers_and_clears_nobody(krum):
    text = krum.read_text()
    assert re.search(r"In rounds 2 to 3, the aggregator.* and 100.0% of attackers", text)
    assert "That is no all-clear" in text


# Paper is A4 with a browser's margins.
@pytest.mark.parametrize(("width", "media"), [(360, "screen"), (717, "print"), (800, "screen")])
def test_nothing_is_clipped_or_tiny(width, media, tab, sweep, large):
    for page in (sweep, large):
        tab.open(page, width=width, media=media)
        tab.value("all('details').forEach(folded => folded.open = true)")
        edges = tab.value("all('td, img, pre, .chart').map(e => e.getBoundingClientRect().right)")
        assert max(edges) <= width == tab.value("document.documentElement.scrollWidth")
        assert not tab.value("all('td, .scroll').some(e => e.scrollWidth > e.clientWidth + 1)")
        size = "parseFloat(getComputedStyle(t).fontSize) * t.ownerSVGElement.getScreenCTM().a"
        assert min(tab.value(f"all('.chart text').map(t => {size})")) > 7


def test_charts_are_light_on_a_dark_page(tab, krum):
    colour = "all('.chart text').map(t => getComputedStyle(t).fill.match(/\\d+/g).map(Number))"
    tab.open(krum, scheme="dark")
    assert np.min(tab.value(colour)) > 150
    tab.open(krum, scheme="dark", media="print")
    assert np.max(tab.value(colour)) < 120


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="poppler-utils is not installed")
def test_paper_has_the_control_columns_and_the_strips(tab, sweep, large):
    tab.open(sweep, media="")
    text = subprocess.check_output(["pdftotext", "-raw", "-", "-"], input=tab.printed()).decode()
    for cell in tab.value("all('td').map(cell => cell.innerText)"):
        assert "".join(cell.split()) in "".join(text.split())
    tab.open(large, media="")
    Path("run.pdf").write_bytes(tab.printed())
    subprocess.run(["pdfimages", "-png", "run.pdf", "image"], check=True)
    images = [Image.open(file) for file in Path().glob("image*.png")]
    (strips,) = (image for image in images if image.size == (ROUNDS, CLIENTS))
    for row, column, kind, _ in expected_strips(large, CLIENTS, 9):
        assert seen_as(strips.getpixel((column, row))) == kind
