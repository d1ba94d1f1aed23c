"""What the rounds' log says about faults, the filter, the aggregation rule and suspects."""

import statistics
from collections.abc import Collection, Sequence

from fbftl_flwr.evaluation.rates import detection, ratio
from fbftl_flwr.runtime.errors import merge_faults
from fbftl_flwr.store.result import (
    AggregationScores,
    BranchRound,
    Fault,
    FilterScores,
    RoundLine,
    Suspicion,
)
from fbftl_flwr.wire.suspicion import THRESHOLD, scores_of, suspects_among


def faults(lines: Sequence[RoundLine]) -> list[Fault]:
    found = []
    for line in lines:
        branches = [(line.attacked, False)]
        if line.no_attackers != line.attacked:
            branches.insert(0, (line.no_attackers, True))
        for branch, control in branches:
            reasons = merge_faults(branch.rejected, branch.failed, branch.missing)
            found += [
                Fault(round=line.round, client=client, reason=reason, control=control)
                for client, reason in sorted(reasons.items())
            ]
    return found


def attacked_rounds(lines: Sequence[RoundLine], start: int, stop: int | None) -> list[BranchRound]:
    return [line.attacked for line in lines if start <= line.round <= (stop or line.round)]


def honest_absence(lines: Sequence[RoundLine], attackers: Collection[int]) -> str | None:
    """Why the federation that ran is not the one configured, if most honest updates are missing."""
    for rounds in ([line.attacked for line in lines], [line.no_attackers for line in lines]):
        arrived = [
            c in branch.shares for branch in rounds for c in branch.sampled if c not in attackers
        ]
        if arrived and 2 * sum(arrived) <= len(arrived):
            return f"honest clients sent only {sum(arrived)} of their {len(arrived)} updates"
    return None


def attackers_idleness(rounds: Sequence[BranchRound], attackers: Collection[int]) -> str | None:
    """Why no attack took place in these rounds, if none did."""
    asked, spoilt = attempts(rounds, attackers)
    if not asked:
        return "no attacker took part in any round of the attack"
    if spoilt == asked:
        return "no attacker's update reached the server"
    if idle_updates(rounds, attackers) == asked - spoilt:
        return (
            "the attackers held no image to poison, or no update to go by; change attack.source, "
            "data.alpha, clients.attackers or the seed"
        )
    return None


def idle_updates(rounds: Sequence[BranchRound], attackers: Collection[int]) -> int:
    """How often an attacker answered without having poisoned anything."""
    return sum(
        client in attackers and client not in branch.poisoned
        for branch in rounds
        if branch.poisoned is not None
        for client in (*branch.shares, *branch.abstained)
    )


def attempts(rounds: Sequence[BranchRound], attackers: Collection[int]) -> tuple[int, int]:
    """How many times attackers were asked for an update, and how many of those a fault spoilt."""
    asked = spoilt = 0
    for branch in rounds:
        asked += sum(client in attackers for client in branch.sampled)
        faulty = merge_faults(branch.rejected, branch.failed, branch.missing)
        spoilt += sum(client in attackers for client in faulty)
    return asked, spoilt


def filter_scores(rounds: Sequence[BranchRound], attackers: Collection[int]) -> FilterScores:
    """Each client counts once, with its latest report."""
    latest = {client: c for branch in rounds for client, c in branch.confusions.items()}
    attacked = [confusion for client, confusion in latest.items() if client in attackers]
    return FilterScores(
        **dict(detection(latest.values())),
        attacked_clients=detection(attacked) if attacked else None,
    )


def aggregation_scores(
    rounds: Sequence[BranchRound], attackers: Collection[int], told: int | None
) -> AggregationScores:
    def turned_away(*, attacking: bool) -> float | None:
        shares = [s for b in rounds for c, s in b.shares.items() if (c in attackers) == attacking]
        return ratio(shares.count(0.0), len(shares))

    theirs = [sum(s for c, s in branch.shares.items() if c in attackers) for branch in rounds]
    return AggregationScores(
        told_attackers=told,
        attackers_share=statistics.fmean(theirs) if attackers and theirs else None,
        attackers_turned_away=turned_away(attacking=True),
        honest_turned_away=turned_away(attacking=False),
    )


def suspicion(
    lines: Sequence[RoundLine], attackers: Collection[int], stop: int | None
) -> Suspicion | None:
    """Scores fade once an attack has stopped, so they are read at its end."""
    scores = scores_of(line.attacked.evidence for line in lines[:stop])
    if not scores:
        return None
    suspects = suspects_among(scores)
    found = sum(client in attackers for client in suspects)
    return Suspicion(
        threshold=THRESHOLD,
        scores={client: round(score, 3) for client, score in sorted(scores.items())},
        suspects=suspects,
        precision=ratio(found, len(suspects)) if attackers else None,
        recall=ratio(found, len(attackers)),
        twin_suspects=suspects_among(
            scores_of(line.no_attackers.evidence for line in lines[:stop])
        ),
    )
