"""A report's tables, as text that `formats` then escapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fbftl_flwr.report.cost import cost_of
from fbftl_flwr.report.figures import ABSENT, percent, signed_points, span, with_interval
from fbftl_flwr.report.groups import Group, varying_keys
from fbftl_flwr.report.runs import Run
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.store.result import Detection, Result

MODELS = {"attacked": "Attacked", "no_attackers": "No attackers", "pretrained": "Pre-trained"}
NO_DEFENCE = "no defence"
INCOMPLETE = (
    "* Some of these runs measured nothing, or their attack was not carried out in full, so this "
    "is not evidence of a defence."
)
DESTROYED = "! The attack destroyed the model in some of these runs, which then have no success."


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str


def controls_table(result: Result) -> Table:
    success, tested = result.attack_success, result.accuracies.no_attackers.n
    given = "Repaired" if result.repair else "As given"
    unfederated = {} if result.scenario["rounds"] else {"attacked": given}
    if success is None:
        unattacked = {"no_attackers": "Federated", "pretrained": "Pre-trained"}
        shown = unfederated or (MODELS if result.attackers else unattacked)
        rows = [
            [name, with_interval(getattr(result.accuracies, key))] for key, name in shown.items()
        ]
        return Table(
            "Accuracy", ["Model", "Accuracy"], rows, f"95% intervals; {tested:,} test images."
        )
    rows = [
        [name, with_interval(getattr(result.accuracies, key)), with_interval(getattr(success, key))]
        for key, name in (unfederated or MODELS).items()
    ]
    counts = [f", {rate.n:,} triggered" for rate in dict(success).values() if rate]
    caption = f"95% intervals; {tested:,} test images{''.join(counts[:1])}."
    if None in dict(success).values():
        caption += " A dash stands for a rate that would mean nothing."
    return Table("Attack and controls", ["Model", "Accuracy", "Attack success"], rows, caption)


def groups_table(groups: Sequence[Group]) -> Table:
    header = ["Attack", "Defence", "Seeds", "Accuracy", "Clean accuracy", "Triggered", "Success"]
    header += ["Across seeds", "No attackers", "Pre-trained", "Poisoning adds"]
    header += ["Accuracy change", "Gain kept"]
    rows = [
        [
            *(group.attack, group.defence or NO_DEFENCE, str(len(group.seeds))),
            *(percent(group.accuracy()), percent(group.accuracy("no_attackers"))),
            f"{rate.n:,}" if (rate := group.success("no_attackers")) else ABSENT,
            _flagged(group, with_interval(group.success())),
            span(group.spread()),
            *(with_interval(group.success(model)) for model in ("no_attackers", "pretrained")),
            signed_points(group.effect("success")),
            signed_points(group.effect("accuracy") if group.runs[0].result.attackers else None),
            _gain_kept(group, groups),
        ]
        for group in groups
    ]
    caption = (
        "Rates are means over seeds, and brackets span every seed's 95% interval. "
        "Clean accuracy is with no attackers. The points that the attack adds or takes are paired, "
        "with a 95% interval for their mean. "
        "Gain kept is a defence's share of the accuracy that federating adds to the "
        "pre-trained model's; where that is not clearly positive, it is the change in points."
    )
    return Table("All settings", header, rows, _noted(caption, groups))


def _gain_kept(group: Group, groups: Sequence[Group]) -> str:
    if not group.defence or (cost := cost_of(group, groups)) is None:
        return ABSENT
    return f"{-100 * cost.lost:+z.1f} points" if cost.kept is None else cost.share


def matrix_table(groups: Sequence[Group]) -> Table:
    """Defences go down the page, since there are usually more of them than attacks."""
    cells = {
        (group.attack, group.defence): _flagged(
            group, f"{percent(group.success())} / {percent(group.accuracy())}"
        )
        for group in groups
    }
    attacks = list(dict.fromkeys(group.attack for group in groups))
    rows = [
        [defence or NO_DEFENCE, *(cells.get((attack, defence), ABSENT) for attack in attacks)]
        for defence in dict.fromkeys(group.defence for group in groups)
    ]
    caption = _noted("Attack success / accuracy of the attacked model.", groups)
    return Table("Attacks by defence", ["Defence", *attacks], rows, caption)


def confusion_table(title: str, scores: Detection) -> Table:
    counts = scores.confusion
    rows = [
        ["Dropped", f"{counts.poisoned_dropped:,}", f"{counts.clean_dropped:,}"],
        ["Kept", f"{counts.poisoned_kept:,}", f"{counts.clean_kept:,}"],
    ]
    caption = (
        f"Accuracy {percent(scores.accuracy)}, precision {percent(scores.precision)}, recall "
        f"{percent(scores.recall)}, F1 {percent(scores.f1)}."
    )
    return Table(title, ["Samples", "Poisoned", "Clean"], rows, caption)


def filter_tables(result: Result) -> list[Table]:
    parts = {
        "Filter, all clients": result.filter,
        "Filter, attacked clients": result.filter and result.filter.attacked_clients,
    }
    return [confusion_table(title, scores) for title, scores in parts.items() if scores]


def run_records(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """One flat record for each run, with numbers as numbers."""
    always = ["data.source", "model.name", "attack.name", "defense.aggregator", "seed"]
    keys = list(dict.fromkeys([*always, *varying_keys(runs)]))
    left_out = {
        "format",
        "scenario",
        "clients",
        "faults",
        "warnings",
        "classes",
        "image_shape",
        "origin",
        "ignored_settings",
    }
    excluded: dict[str, Any] = dict.fromkeys([*left_out, "environment"], True)
    excluded["suspicion"] = {"threshold", "scores", "suspects", "twin_suspects"}
    excluded["certificate"] = {"clients": {"curve", "failed_groups"}}
    records = []
    for run in runs:
        measures = flatten(run.result.model_dump(exclude=excluded))
        records.append(
            {"run": run.name, **run.labels, **{key: run.settings.get(key) for key in keys}}
            | {key: value for key, value in measures.items() if value is not None}
            | {"faults": len(run.result.faults)}
        )
    return records


def _marks(group: Group) -> list[str]:
    """The footnotes that apply, each of which starts with its mark."""
    kinds = {run.verdict.kind for run in group.runs}
    doubtful = "not-measured" in kinds or any(r.result.attack_complete is False for r in group.runs)
    return [INCOMPLETE] * doubtful + [DESTROYED] * any(run.destroyed for run in group.runs)


def _flagged(group: Group, text: str) -> str:
    return " ".join([text, *(note[0] for note in _marks(group))])


def _noted(caption: str, groups: Sequence[Group]) -> str:
    return " ".join([caption, *dict.fromkeys(note for group in groups for note in _marks(group))])
