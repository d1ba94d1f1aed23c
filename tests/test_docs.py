"""The manual's commands and code run, and its generated tables are current."""

import re
import sys
from pathlib import Path

import pytest
from support.images import needs_weights, pictures, write_folder
from support.processes import ROOT, free_port

BLOCK = re.compile(r"(<!-- (?:not run|the same on|goes on)[^\n]*\n)?```(\w+)\n(.*?)```", re.S)
HUB_MODELS = ("timm/resnet18.a1_in1k", "facebook/dinov2-small")
# At their full length these take minutes, and test_adaptive.py shows that they work.
BOTH_DEFENCES = "--set defense.pretraining=robust --set defense.inference=erase"
BRIEFLY = " --set defense.robust_epochs=1 --set defense.detector_steps=20"
MARKS = {"own-data.md": list(map(needs_weights, HUB_MODELS))}


def runnable(page):
    blocks = BLOCK.findall(page.read_text())
    return [code for note, language, code in blocks if language in ("sh", "python") and not note]


PAGES = [
    pytest.param(page, id=page.name, marks=MARKS.get(page.name, ()))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if runnable(page)
]


@pytest.mark.parametrize("page", PAGES)
def test_the_page_runs_from_top_to_bottom(page, processes, tmp_path):
    for seed, (part, count) in enumerate((("train", 8), ("test", 1))):
        write_folder(tmp_path / "signs" / part, *pictures(count, seed=seed))
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").touch()  # The tests' environment is on PATH already.
    # The default port may be taken on the machine that runs the tests.
    elsewhere = rf"\g<0> --address 127.0.0.1:{free_port()}"
    output = ""
    for note, language, code in BLOCK.findall(page.read_text()):
        if named := re.match(r"# file: (\S+)", code):
            if "/" not in named[1]:  # test_methods.py tries those that go into the package.
                Path(named[1]).write_text(code)
        elif "the same on" in note:
            assert " ".join(code.split()) in " ".join(output.split())
        elif "goes on" in note:
            output = processes.start(sys.executable, "-c", runnable(page)[0] + code).finish()
        elif language == "python" and not note:
            output = processes.start(sys.executable, "-c", code).finish()
        elif language == "sh" and not note:
            commands = re.sub(r"fbftl (server|client)", elsewhere, code)
            commands = commands.replace(BOTH_DEFENCES, BOTH_DEFENCES + BRIEFLY)
            commands = commands.replace("run signs.toml", "run signs.toml --set attack.steps=1")
            output = processes.start("bash", "-ec", commands).finish()
    if re.search(r"fbftl (run|server)", "".join(runnable(page))):
        assert list(tmp_path.glob("runs/*/report.html"))


def test_generated_tables_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    from generate import pages

    stale = [
        path.name for path, text in pages().items() if path.read_text(encoding="utf-8") != text
    ]
    assert not stale, "run `make generate`"


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert not anchor or anchor in slugs, f"{page.name}: {target}#{anchor}"
