"""The sentences that state a vote's proof and what it assumes."""

from collections.abc import Iterator

from fbftl_flwr.report.figures import percent
from fbftl_flwr.store.result import Result

POINTS_SHOWN = 8


def vote_sentences(result: Result) -> Iterator[str]:
    if result.certificate is None or (proof := result.certificate.clients) is None:
        return
    scored = f"these {proof.accuracy.n:,} {result.inputs}"
    claim = f"accuracy on {scored} is at least {percent(proof.accuracy)}"
    if bound := proof.success_bound:
        claim += f", and success on these {bound.n:,} triggered ones is at most {percent(bound)}"
    clients = f"{proof.attackers} hostile client{'s' * (proof.attackers != 1)}"
    yield f"Proven by the vote of {proof.groups} groups, against any {clients}: {claim}."
    if proof.failed_groups:
        yield f"Groups that failed, and count as further hostile votes: {len(proof.failed_groups)}."
    if 2 * (proof.attackers + len(proof.failed_groups)) > proof.groups:
        yield "So many hostile votes are a majority; a useful proof needs more groups."
    shown = proof.curve[:: -(-len(proof.curve) // POINTS_SHOWN)]
    points = ", ".join(f"{own.attackers}: {percent(own.accuracy)}" for own in shown)
    yield f"Proven accuracy by the number of hostile clients is {points}."
    text = (
        "The proof assumes an honest server, clean public data and backbone, and that no client "
        "chooses its group. Each identity that an attacker holds (a Sybil) counts as a client."
    )
    if proof.adapted_triggers:
        text += " These triggers were made for this run's model; other ones may pass the bound."
    elif bound:
        text += " It says nothing of other triggers."
    yield text
