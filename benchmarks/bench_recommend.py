"""`recommend` beside a sweep of every defence against every attack, in CPU time."""

import argparse
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import fbftl_flwr
from fbftl_flwr.recommending import candidates
from fbftl_flwr.recommending.candidates import UNDEFENDED, Attack, Defence
from fbftl_flwr.recommending.subject import Subject
from fbftl_flwr.recommending.trials import Pairing, Trial, harm_of, objection, worst
from fbftl_flwr.report.figures import with_interval
from fbftl_flwr.report.formats import markdown_rows
from fbftl_flwr.report.ranking import AFFORDABLE_COST
from fbftl_flwr.report.runs import find_runs
from fbftl_flwr.sweeps.grid import Cell
from fbftl_flwr.sweeps.runner import run_cells

SMALL = {"device": "cpu", "rounds": 3, "pretrain.seed": 0}
SET_UPS = {
    "fb-ftl": SMALL,
    "skewed": SMALL | {"attack.name": "pattern", "data.partition": "dirichlet"},
    "learning": SMALL
    | {"attack.name": "dba", "data.public_share": 0.1, "clients.count": 8, "clients.attackers": 2},
}
ATTACKS = ["square", "cross", "ipm", "alie", "min-max"]
QUICK = [defence for defence in candidates.single_defences(()) if not defence.slow]
SWEEP_SEED = 7  # One that `recommend` does not use.


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def every_attack(subject: Subject) -> list[Attack]:
    """Each trigger plain, amplified and tailored, and each attack on accuracy."""
    fixed = [subject.attack, *candidates.fixed_attacks(ATTACKS)]
    triggers = [attack for attack in fixed if attack.plain != candidates.NO_ATTACK]
    forms = [*fixed, *(trigger.changed(candidates.AMPLIFIED) for trigger in triggers)]
    forms += [known for attack in fixed for known in candidates.knowing_the_rule(attack)]
    return list(dict.fromkeys(forms))


def sweep(subject: Subject, defences: list[Defence], out: Path, workers: int) -> float:
    """Its CPU seconds. A folder that holds a finished sweep is not run again."""
    if not (timing := out.with_suffix(".json")).is_file():
        cells, started = [], cpu_seconds()
        for attack in every_attack(subject):
            for defence in defences:
                with suppress(fbftl_flwr.InputError):
                    scenario = subject.scenario(attack, defence, {"seed": SWEEP_SEED})
                    cells.append(Cell({"attack": attack.name, "defence": defence.name}, scenario))
        run_cells(cells, cells, out, workers=workers)
        timing.write_text(json.dumps(cpu_seconds() - started))
    return json.loads(timing.read_text())


def trials_in(out: Path) -> dict[str, list[Trial]]:
    runs, failed = find_runs(out)
    found: dict[str, list[Trial]] = {}
    for labels, run, error in [
        *((run.labels, run, "") for run in runs),
        *((cell.labels, None, cell.error) for cell in failed),
    ]:
        pairing = Pairing(Attack(labels["attack"], {}), Defence(labels["defence"], {}), SWEEP_SEED)
        found.setdefault(labels["defence"], []).append(Trial(pairing, run, error))
    return found


def compare(name: str, out: Path, workers: int) -> list[str]:
    subject = Subject(fbftl_flwr.load_scenario(None, SET_UPS[name]))
    swept = sweep(subject, [UNDEFENDED, *QUICK], out / "sweep", workers)
    started = cpu_seconds()
    result = fbftl_flwr.recommend(
        subject.given,
        out=out / "recommend",
        budget=3600,
        attacks=ATTACKS,
        defences=[defence.name for defence in QUICK],
        workers=workers,
    )
    spent, trials = cpu_seconds() - started, trials_in(out / "sweep")
    runs, undefended = sum(map(len, trials.values())), trials[UNDEFENDED.name]
    sound = [n for n in trials if not objection(trials[n], undefended, AFFORDABLE_COST, final=True)]
    best = min(sound, key=lambda own: harm_of(worst(trials[own])))
    pick = Defence.of(result.choice.settings) if result.choice else UNDEFENDED
    if pick.name not in trials:  # A pair, which is scored as the sweep's own defences were.
        sweep(subject, [pick], out / "pair", workers)
        trials |= trials_in(out / "pair")
    scores = [f"{n}, {with_interval(worst(trials[n]).harm)}" for n in (pick.name, best)]
    if doubt := objection(trials[pick.name], undefended, AFFORDABLE_COST, final=True):
        scores[0] += f". {doubt}"
    return [
        *(name, with_interval(worst(undefended).harm), *scores),
        *(f"{result.runs} / {runs}", f"{spent:.0f} / {swept:.0f} = {spent / swept:.2f}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the runs")
    parser.add_argument("names", nargs="*", default=list(SET_UPS), help="of the set-ups")
    parser.add_argument("--workers", type=int, default=2)
    arguments, rows = parser.parse_args(), []
    for name in arguments.names:
        # Neither side pays for the pre-trained model, which they share.
        with tempfile.TemporaryDirectory() as scratch:
            fbftl_flwr.run(None, SET_UPS[name] | {"rounds": 0}, out=scratch)
        rows.append(compare(name, arguments.out / name, arguments.workers))
    header = ["Set-up", "No defence", "Recommended", "The sweep's best", "Runs", "CPU seconds"]
    print(markdown_rows(header, rows))


if __name__ == "__main__":
    main()
