"""The tables that compare a sweep's attacks and defences."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fbftl_flwr.report.blocks import Cell, Table
from fbftl_flwr.report.cost import cost_of
from fbftl_flwr.report.figures import (
    ABSENT,
    in_points,
    percent,
    signed_points,
    span,
    with_interval,
)
from fbftl_flwr.report.groups import Group
from fbftl_flwr.report.ranking import AFFORDABLE_COST, DESTRUCTION, TOLD, Ranking, Standing
from fbftl_flwr.report.timeline import MEASURES
from fbftl_flwr.store.result import Rate

INCOMPLETE = (
    "* Some of these runs measured nothing, or their attack was not carried out in full, so this "
    "is not evidence of a defence."
)
DESTROYED = "! The attack destroyed the model in some of these runs, which then have no success."
TOLD_NOTE = f"† This defence {TOLD}."
MEANS = "Rates are means over seeds, and brackets span every seed's 95% interval."


class Matrix(NamedTuple):
    measure: str
    cells: dict[tuple[str, str], Group]  # By attack and defence.
    attacks: list[str]
    defences: list[str]

    def rate(self, group: Group) -> Rate | None:
        return group.success() if self.measure == "success" else group.accuracy()


def matrices(groups: Sequence[Group]) -> Iterator[Matrix]:
    """Of success and of accuracy, if there are defences to compare."""
    for measure in MEASURES:
        own = [g for g in groups if measure != "success" or g.runs[0].result.attack_success]
        cells = {(group.attack, group.defence_name): group for group in own}
        attacks, defences = (list(dict.fromkeys(key[side] for key in cells)) for side in (0, 1))
        if len(defences) > 1:
            yield Matrix(measure, cells, attacks, defences)


def matrix_table(matrix: Matrix) -> Table:
    """Defences go down the page, since there are usually more of them than attacks."""
    groups = list(matrix.cells.values())
    rates = {key: matrix.rate(group) for key, group in matrix.cells.items()}
    # Neither a failed attack nor a model that learns nothing makes a defence the best.
    sound = {
        key: rate.rate
        for key, group in matrix.cells.items()
        if (rate := rates[key])
        and not _marks(group)
        and not (group.defence and (cost := cost_of(group, groups)) and cost.worthless)
    }
    ordered = sorted(sound.items(), key=lambda pair: pair[1], reverse=matrix.measure == "success")
    best = {attack: in_points(rate) for (attack, _), rate in ordered}

    def cell(attack: str, defence: str) -> str:
        if (group := matrix.cells.get((attack, defence))) is None:
            return ABSENT
        if (rate := rates[attack, defence]) is None:
            return flagged(group, ABSENT)
        seeds, mean = group.each_seed(matrix.measure), in_points(rate.rate)
        text = f"{mean} ± {in_points(statistics.stdev(seeds))}" if len(seeds) > 1 else mean
        return Cell(flagged(group, text), best=(attack, defence) in sound and mean == best[attack])

    named = {group.defence_name: _defence(group) for group in groups}
    rows = [[named[d], *(cell(attack, d) for attack in matrix.attacks)] for d in matrix.defences]
    caption = (
        "Percentages, of the attacked model: the mean over seeds, ± their standard deviation if "
        "there are several. The best of each column is in bold."
    )
    title = f"{MEASURES[matrix.measure]} by defence"
    return Table(title, ["Defence", *matrix.attacks], rows, noted(caption, groups, told=True))


def ranking_table(ranking: Ranking) -> Table:
    plain, at_accuracy = ranking.undefended, ranking.aim.at_accuracy

    def row(rank: str, standing: Standing) -> list[str]:
        worst, cost = standing.worst, standing.cost
        rate = worst.accuracy() if at_accuracy and standing.harm else standing.harm
        return [
            *(rank, _defence(worst)),
            Cell(flagged(worst, with_interval(rate)), best=rank == "1"),
            worst.attack if rate else ABSENT,
            in_points(cost.lost) if cost and worst.defence else ABSENT,
            _remarks(standing),
        ]

    rows = [row(str(rank), own) for rank, own in enumerate(ranking.ranked, start=1)]
    rows += [row(ABSENT, own) for own in (*ranking.excluded, plain)]
    measure = "accuracy" if at_accuracy else "success"
    header = ["Rank", "Defence", f"Worst {measure}", "Worst attack", "Cost", "Remarks"]
    caption = (
        f"Ranked by the {'lower' if at_accuracy else 'upper'} end of the brackets, which is the "
        "worst seed of the worst attack. Cost is the points of accuracy lost with no attackers; "
        f"defences that cost over {100 * AFFORDABLE_COST:g} come last. {MEANS}"
    )
    title = "Defences against " + ("attacks on accuracy" if at_accuracy else "backdoors")
    title += f" ({plain.worst.federation})" * bool(plain.worst.federation)
    shown = [own.worst for own in (*ranking.ranked, *ranking.excluded, plain)]
    return Table(title, header, rows, noted(caption, shown, told=True), keys=2)


def _remarks(standing: Standing) -> str:
    remarks = []
    if backfire := standing.backfire:
        remarks.append(
            f"{'Worse' if backfire.clear else 'Perhaps worse'} than none: it {backfire}."
        )
    if standing.worst.defence and standing.excluded:
        remarks.append(f"Not ranked: it {standing.excluded}.")
    elif standing.worst.defence and not standing.adapted:
        remarks.append("No attacker knew it.")
    elif standing.excluded == DESTRUCTION:
        remarks.append("An attack destroyed the model.")
    return " ".join(remarks)


def success_table(groups: Sequence[Group]) -> Table:
    groups = [group for group in groups if group.runs[0].result.attack_success]
    header = ["Attack", "Defence", "Triggered", "Success", "Across seeds", "No attackers"]
    header += ["Pre-trained", "Poisoning adds"]
    rows = [
        [
            *(group.attack, _defence(group)),
            f"{rate.n:,}" if (rate := group.success("no_attackers")) else ABSENT,
            flagged(group, with_interval(group.success())),
            _range(group, "success"),
            *(with_interval(group.success(model)) for model in ("no_attackers", "pretrained")),
            signed_points(group.effect("success")),
        ]
        for group in groups
    ]
    caption = f"{MEANS} The points that poisoning adds are paired, with a 95% interval."
    return Table("Success and its controls", header, rows, noted(caption, groups, told=True), 2)


def accuracy_table(groups: Sequence[Group]) -> Table:
    header = ["Attack", "Defence", "Seeds", "Accuracy", "Across seeds", "No attackers"]
    header += ["The attack adds", "Gain kept"]
    rows = [
        [
            *(group.attack, _defence(group), str(len(group.seeds))),
            *(flagged(group, with_interval(group.accuracy())), _range(group, "accuracy")),
            percent(group.accuracy("no_attackers")),
            signed_points(group.effect("accuracy") if group.runs[0].result.attackers else None),
            _gain_kept(group, groups),
        ]
        for group in groups
    ]
    caption = (
        f"{MEANS} Gain kept is a defence's share of the accuracy that federating adds to the "
        "pre-trained model's; where that is not clearly positive, it is the change in points."
    )
    return Table("Accuracy and its controls", header, rows, noted(caption, groups, told=True), 2)


def proofs_table(groups: Sequence[Group]) -> Table:
    rows = []
    for group in groups:
        names = [group.attack, _defence(group)]
        proofs = [run.result.certificate for run in group.runs if run.result.certificate]
        if votes := [proof.clients for proof in proofs if proof.clients]:
            bounds = [own.success_bound.rate for own in votes if own.success_bound]
            least = percent(min(own.accuracy.rate for own in votes))
            against = f"any {votes[0].attackers} of the clients"
            rows.append([*names, against, percent(max(bounds, default=None)), least])
        if patches := [proof.patch for proof in proofs if proof.patch]:
            most = max((own.success_bound or own.worst_bound).rate for own in patches)
            against = f"any {patches[0].side}x{patches[0].side} patch"
            rows.append([*names, against, percent(most), ABSENT])
        if masks := [own.mask_bound.rate for own in patches if own.mask_bound]:
            rows.append([*names, "anything in this attack's masks", percent(max(masks)), ABSENT])
    header = ["Attack", "Defence", "Against", "Success at most", "Accuracy at least"]
    caption = "The weakest bound of any seed. Each run's page says what its proof assumes."
    return Table("Proofs", header, rows, caption, 2)


def _range(group: Group, measure: str) -> str:
    rates = group.each_seed(measure)
    return span((min(rates), max(rates)) if len(rates) > 1 else None)


def _gain_kept(group: Group, groups: Sequence[Group]) -> str:
    if not group.defence or (cost := cost_of(group, groups)) is None:
        return ABSENT
    return f"{in_points(-cost.lost, '+')} points" if cost.kept is None else cost.share


def _defence(group: Group) -> str:
    return group.defence_name + " †" * group.told


def _marks(group: Group) -> list[str]:
    """The footnotes that apply, each of which starts with its mark."""
    kinds = {run.verdict.kind for run in group.runs}
    doubtful = "not-measured" in kinds or any(r.result.attack_complete is False for r in group.runs)
    return [INCOMPLETE] * doubtful + [DESTROYED] * any(run.destroyed for run in group.runs)


def flagged(group: Group, text: str) -> str:
    return " ".join([text, *(note[0] for note in _marks(group))])


def noted(caption: str, groups: Sequence[Group], *, told: bool = False) -> str:
    """With `told`, the groups' defences are shown with their daggers."""
    notes = [note for g in groups for note in _marks(g) + [TOLD_NOTE] * (told and g.told)]
    return " ".join([caption, *dict.fromkeys(notes)])
