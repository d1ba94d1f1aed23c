"""`--require`, `--json`, `--version` and the callback."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from support.results import made
from support.scenarios import as_options, run
from typer.testing import CliRunner

import fbftl_flwr
from fbftl_flwr import InputError
from fbftl_flwr.cli.main import app
from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.report.requirements import FIGURES, Requirement
from fbftl_flwr.store.run_folder import RunFolder

SQUARE = {"attack.name": "square"}


def checked(text, finished):
    return Requirement.parse(text).check(finished)


def edited(finished, **changes):
    return replace(finished, result=finished.result.model_copy(update=changes))


def test_the_cautious_end_decides():
    finished = made("mean", 90, 900, attacked=880)
    failed = checked("success<=0.1", finished)
    assert (failed.passed, failed.compared) == (False, wilson(90, 1000).high)
    assert "9.0% of 1,000 samples, and could be as high as 10.9%. More test" in failed.reason
    assert checked(" Success ≤ 11 %", finished).passed
    assert checked("accuracy>=0.87", finished).compared == wilson(880, 1000).low
    assert [checked(f"accuracy>{n}", finished).passed for n in (0.85, 0.87)] == [True, False]
    assert [checked(f"accuracy_lost<{n}", finished).passed for n in (0.03, 0.025)] == [True, False]
    assert [checked(f"success-added<={n}", made("mean", 120)).passed for n in (0.03, 0.025)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("figure", FIGURES)
@pytest.mark.parametrize(
    ("finished", "cause"),
    [
        (made("mean", 0, correct=100), "Nothing was measured"),
        (made("krum", 0, complete=False), "not carried out in full"),
        (made("clip", 100, correct=800), "learned nothing"),
        (edited(made("clip", 0), model_changed=False), "learned nothing"),
    ],
)
def test_a_run_that_shows_nothing_meets_nothing(figure, finished, cause, monkeypatch):
    monkeypatch.setitem(vars(finished), "rounds", [])
    for text in (f"{figure}<=1", f"{figure}>=0"):
        outcome = checked(text, finished)
        assert not outcome.passed and outcome.compared is None and cause in outcome.reason


def test_a_figure_that_was_not_measured_fails():
    plain = made("mean", 0)
    assert checked("success<=1", plain).passed
    for text, finished in (
        ("success<=1", made("mean", 0, attacked=100)),
        ("success<=1", edited(plain, attack_success=None)),
        ("success<=1", edited(plain, clients=[])),
        ("accuracy-lost<=1", edited(plain, clients=[])),
        ("proven-success<=1", plain),
        ("proven-accuracy>=0", plain),
    ):
        assert not checked(text, finished).passed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("success", "in quotes"),
        ("success=0.1", "in quotes"),
        ("sucess<=0.1", "did you mean success"),
        *((f"success<={limit}", "0.1 or 10%") for limit in ("10", "nan", "0,1", "-1", "101%")),
    ],
)
def test_a_mistyped_requirement_is_refused_before_the_run(text, message):
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, ["run", "--require", text], catch_exceptions=False)
    assert not Path("runs").exists()


def test_the_command_exits_3_names_the_figure_and_prints_json():
    settings = SQUARE | {"attack.scale": 4, "attack.stop": 1, "rounds": 3}
    start = ["run", *as_options(settings), "--out", "out", "--require", "accuracy>=0.5"]
    first = CliRunner().invoke(app, start)
    assert first.exit_code == 0 and "Met: accuracy>=0.5" in first.stdout
    done = CliRunner().invoke(app, [*start, "--resume", "--json", "--require", "success<=0"])
    assert done.exit_code == 3
    assert re.search(r"NOT MET: success<=0\. It is [\d.]+%", done.stderr)
    printed = json.loads(done.stdout)
    assert [own["passed"] for own in printed.pop("requirements")] == [True, False]
    assert printed == json.loads(Path(printed["folder"], "result.json").read_text()) | {
        "folder": str(Path("out").absolute())
    }
    peak, end = fbftl_flwr.check("out", "peak-success<=1", "success<=1")
    highs = [line.attacked.success.high for line in RunFolder(Path("out")).read_rounds()]
    assert peak.compared == max(highs) > end.compared


def test_version_and_help():
    assert re.fullmatch(
        r"fbftl \d\S+ \(Flower \S+\)\n", CliRunner().invoke(app, "--version").stdout
    )
    for command in ("run", "audit", "sweep", "client"):
        shown = CliRunner().invoke(app, [command, "--help"]).stdout
        assert re.search(r"\[(default|required)", shown) and "\\[" not in shown


def test_the_callback_gets_each_round_once_and_can_stop_the_run():
    seen = []

    def stop_once(line):
        seen.append(line)
        assert not Path("out/result.json").exists()
        if len(seen) == 1:
            raise KeyError("enough")

    with pytest.raises(KeyError, match="enough"):
        run(SQUARE, "out", on_round=stop_once)
    run(SQUARE, "out", on_round=stop_once, resume=True)
    assert seen == RunFolder(Path("out")).read_rounds()

    # On Ray, another process writes the log.
    relayed, (first, second) = [], Path("out/rounds.jsonl").read_bytes().splitlines(keepends=True)
    catch_up = (folder := RunFolder(Path.cwd(), relayed.append)).follower()
    for written, whole in ((first[:9], 0), (first + second[:9], 1), (first + second, 2)):
        folder.rounds_file.write_bytes(written)
        catch_up()
        assert relayed == seen[:whole]
