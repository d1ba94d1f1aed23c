"""The tables of one run."""

import statistics
from collections.abc import Iterator, Sequence

from fbftl_flwr.report.blocks import Table
from fbftl_flwr.report.figures import ABSENT, percent, with_interval
from fbftl_flwr.report.patch_proof import patch_bounds
from fbftl_flwr.store.result import Detection, Result, RoundLine

MODELS = {"attacked": "Attacked", "no_attackers": "No attackers", "pretrained": "Pre-trained"}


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
            "Accuracy",
            ["Model", "Accuracy"],
            rows,
            f"95% intervals; {tested:,} test {result.inputs}.",
        )
    rows = [
        [name, with_interval(getattr(result.accuracies, key)), with_interval(getattr(success, key))]
        for key, name in (unfederated or MODELS).items()
    ]
    counts = [f", {rate.n:,} triggered" for rate in dict(success).values() if rate]
    caption = f"95% intervals; {tested:,} test {result.inputs}{''.join(counts[:1])}."
    if None in dict(success).values():
        caption += " A dash stands for a rate that would mean nothing."
    return Table("Attack and controls", ["Model", "Accuracy", "Attack success"], rows, caption)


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


def proof_tables(result: Result) -> Iterator[Table]:
    if result.certificate and (proof := result.certificate.clients):
        rows = [
            [str(own.attackers), percent(own.accuracy), percent(own.success_bound)]
            for own in proof.curve
        ]
        header = ["Hostile clients", "Accuracy at least", "Success at most"]
        caption = f"By the vote of {proof.groups} groups, on the samples that were scored."
        yield Table("Proven against hostile clients", header, rows, caption)
    if bounds := patch_bounds(result):
        rows = [[name, f"{rate.n:,}", with_interval(rate)] for name, rate in bounds.items()]
        caption = "Each bound holds on the images that it counts; its 95% interval is for others."
        yield Table("Proven against patches", ["Case", "Images", "Success at most"], rows, caption)


def clients_table(result: Result, rounds: Sequence[RoundLine]) -> Table:
    shares: dict[int, list[float]] = {client.partition: [] for client in result.clients}
    for line in rounds:
        for client, share in line.attacked.shares.items():
            shares.setdefault(client, []).append(share * len(line.attacked.shares))
    scores = result.suspicion.scores if result.suspicion else {}
    suspects = result.suspicion.suspects if result.suspicion else []
    rows = []
    for number, role in ((client.partition, client.role) for client in result.clients):
        own, score = shares[number], scores.get(number)
        mean = f"{statistics.fmean(own):.2f}" if own else ABSENT
        suspicion = ABSENT if score is None else f"{score:.2f}{', suspect' * (number in suspects)}"
        rows.append([str(number), role, str(len(own)), str(own.count(0)), mean, suspicion])
    header = ["Client", "Role", "Updates", "Turned away", "Mean share", "Suspicion"]
    return Table("Clients", header, rows, "Over all rounds. An equal share is 1.")
