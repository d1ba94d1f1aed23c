"""A report's tables, as text that `formats` then escapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fbftl_flwr.report.figures import ABSENT, percent, span, with_interval
from fbftl_flwr.report.runs import Group, Run, varying_keys
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.store.result import Detection, Result

MODELS = {"attacked": "Attacked", "no_attackers": "No attackers", "pretrained": "Pre-trained"}
NO_DEFENCE = "no defence"
INCOMPLETE = "* Some attackers' updates never arrived, so this is not evidence of a defence."


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str


def controls_table(result: Result) -> Table:
    success, tested = result.attack_success, result.accuracies.no_attackers.n
    if success is None:
        shown = {"no_attackers": "Federated", "pretrained": "Pre-trained"}
        rows = [
            [name, with_interval(getattr(result.accuracies, key))] for key, name in shown.items()
        ]
        return Table(
            "Accuracy", ["Model", "Accuracy"], rows, f"95% intervals; {tested:,} test images."
        )
    rows = [
        [name, with_interval(getattr(result.accuracies, key)), with_interval(getattr(success, key))]
        for key, name in MODELS.items()
    ]
    caption = f"95% intervals; {tested:,} test images, {success.no_attackers.n:,} triggered."
    return Table("Attack and controls", ["Model", "Accuracy", "Attack success"], rows, caption)


def groups_table(groups: Sequence[Group]) -> Table:
    header = ["Attack", "Defence", "Seeds", "Accuracy", "Clean accuracy", "Triggered", "Success"]
    header += ["Across seeds", "No attackers", "Pre-trained"]
    rows = [
        [
            *(group.attack, group.defence or NO_DEFENCE, str(group.seeds)),
            *(percent(group.accuracy()), percent(group.accuracy("no_attackers"))),
            f"{rate.n:,}" if (rate := group.success("pretrained")) else ABSENT,
            _flagged(group, with_interval(group.success())),
            span(group.spread()),
            *(with_interval(group.success(model)) for model in ("no_attackers", "pretrained")),
        ]
        for group in groups
    ]
    caption = (
        "Rates are means over seeds, and brackets span every seed's 95% interval. "
        "Clean accuracy is with no attackers."
    )
    return Table("All settings", header, rows, _noted(caption, groups))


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
    left_out = {"format", "scenario", "clients", "faults", "warnings", "classes", "image_shape"}
    records = []
    for run in runs:
        measures = flatten(run.result.model_dump(exclude={*left_out, "environment"}))
        records.append(
            {"run": run.name, **run.labels, **{key: run.settings.get(key) for key in keys}}
            | {key: value for key, value in measures.items() if value is not None}
            | {"faults": len(run.result.faults)}
        )
    return records


def _is_doubtful(group: Group) -> bool:
    return any(run.result.attack_complete is False for run in group.runs)


def _flagged(group: Group, text: str) -> str:
    return f"{text} *" if _is_doubtful(group) else text


def _noted(caption: str, groups: Sequence[Group]) -> str:
    return f"{caption} {INCOMPLETE}" if any(map(_is_doubtful, groups)) else caption
