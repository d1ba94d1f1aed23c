"""Defences in order of their worst case, and the sentence that names the best."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fbftl_flwr.report.backfiring import Backfire, backfire_of
from fbftl_flwr.report.cost import Cost, cost_of
from fbftl_flwr.report.figures import percent
from fbftl_flwr.report.groups import Group
from fbftl_flwr.store.result import Rate

# A defence that costs more accuracy than this is named only if no other was tried.
AFFORDABLE_COST = 0.05
MOST_NAMED = 3
DESTRUCTION = "let an attack destroy the model"
TOLD = "was told how many clients attack, which a real server does not know"


class Aim(NamedTuple):
    at_accuracy: bool
    harm: Callable[[Group], Rate | None]
    wording: Callable[[Rate], str]


def _errors(group: Group) -> Rate:
    right = group.accuracy()
    return Rate(rate=1 - right.rate, n=right.n, low=1 - right.high, high=1 - right.low)


BACKDOOR = Aim(False, Group.success, lambda success: f"leaves {percent(success)}")
ACCURACY = Aim(True, _errors, lambda errors: f"keeps {percent(1 - errors.rate)} accuracy")


class Standing(NamedTuple):
    worst: Group  # The defence under its worst attack.
    harm: Rate | None
    cost: Cost | None
    adapted: bool
    backfire: Backfire | None
    excluded: str  # Why it is not ranked, if it is not.


class Ranking(NamedTuple):
    aim: Aim
    undefended: Standing
    ranked: list[Standing]  # The best first.
    excluded: list[Standing]


def rankings(groups: Sequence[Group]) -> Iterator[Ranking]:
    """One for each federation and aim that has both undefended and defended runs."""
    for federation in dict.fromkeys(group.federation for group in groups):
        peers = [group for group in groups if group.federation == federation]
        for aim in (BACKDOOR, ACCURACY):
            if (ranking := _rank(peers, aim)) and (ranking.ranked or ranking.excluded):
                yield ranking


def _rank(peers: Sequence[Group], aim: Aim) -> Ranking | None:
    """A defence is judged by the worst seed of its worst attack, and only if it met every attack
    with that aim that ran undefended, on every seed that measured anything."""
    attacks = {group.attack for group in peers if not group.defence and _faced(group, aim)}
    if not attacks:
        return None
    required = {trial for group in peers for trial in _faced(group, aim) if trial[0] in attacks}
    standings = {
        name: _judge([group for group in peers if group.defence == name], peers, required, aim)
        for name in dict.fromkeys(group.defence for group in peers)
    }
    undefended = standings.pop("")
    ranked = sorted((own for own in standings.values() if not own.excluded), key=_order)
    return Ranking(aim, undefended, ranked, [own for own in standings.values() if own.excluded])


def _order(standing: Standing) -> tuple[bool, float, float]:
    assert standing.cost and standing.harm
    return standing.cost.lost > AFFORDABLE_COST, standing.harm.high, standing.cost.lost


def _faced(group: Group, aim: Aim) -> set[tuple[str, object]]:
    """The attack and seed of each run in which an attack with this aim was carried out in full."""
    return {
        (group.attack, run.seed)
        for run in group.runs
        if run.result.attack_complete and run.result.aims_at_accuracy == aim.at_accuracy
    }


def _judge(
    trials: Sequence[Group], peers: Sequence[Group], required: set[tuple[str, object]], aim: Aim
) -> Standing:
    aimed = [g for g in trials if g.runs[0].result.aims_at_accuracy == aim.at_accuracy]
    scored = [(group, rate) for group in aimed if (rate := aim.harm(group))]
    worst, harm = max(scored, key=lambda pair: pair[1].high) if scored else (trials[0], None)
    cost, excluded = cost_of(worst, peers), ""
    if any(run.destroyed for group in trials for run in group.runs):
        excluded = DESTRUCTION
    elif any((own := cost_of(group, peers)) and own.worthless for group in trials):
        excluded = "is no better than not federating"
    elif not required <= {trial for group in trials for trial in _faced(group, aim)}:
        excluded = "lacks a full measurement for some attack or seed"
    elif cost is None:
        excluded = "shares no seed with an undefended run"
    adapted = any(group.adaptive for group, _ in scored)
    return Standing(worst, harm, cost, adapted, backfire_of(aimed, peers), excluded)


def best_defence(worst: Group, groups: Sequence[Group], *, finished: bool) -> str:
    """`worst` is the most exposed group."""
    if worst.defence:
        return "No undefended run measured the exposure, so no defence's gain or cost is known."
    aim = ACCURACY if worst.runs[0].result.aims_at_accuracy else BACKDOOR
    peers = [group for group in groups if group.federation == worst.federation]
    if not any(group.defence for group in peers):
        if any(group.defence for group in groups):
            return "No defence was run with these settings."
        return "No defence was tested." if finished else "No run with a defence has finished."
    ranking = _rank(peers, aim)
    if ranking is None or not _faced(worst, aim):
        return "The attack was not carried out in full, so this may understate the exposure."
    excluded = [f"{own.worst.defence} {own.excluded}" for own in ranking.excluded]
    backfired = [
        f"{own.worst.defence} {own.backfire}"
        for own in (*ranking.ranked, *ranking.excluded)
        if own.backfire and own.backfire.clear
    ]
    sentences = [
        _choice(ranking.ranked, aim.harm(worst), aim),
        _listed("Worse than no defence", backfired),
        _listed("Not ranked", excluded),
    ]
    return " ".join(filter(None, sentences))


def _choice(ranked: Sequence[Standing], undefended: Rate | None, aim: Aim) -> str:
    if not ranked or (harm := (best := ranked[0]).harm) is None:
        return "No defence can be recommended."
    outcome = f"{best.worst.defence}, {aim.wording(harm)} and {best.cost}"
    if undefended and harm.high >= undefended.low:
        return f"No defence clearly lowers that: the best, {outcome}."
    attacker = (
        "that counts an attacker who knew it" if best.adapted else "no attacker adapted to it"
    )
    return f"The best defence, {outcome}; {attacker}." + f" It {TOLD}." * best.worst.told


def _listed(title: str, items: Sequence[str]) -> str:
    more = [f"and {len(items) - MOST_NAMED} more"] * (len(items) > MOST_NAMED)
    return f"{title}: {'; '.join([*items[:MOST_NAMED], *more])}." if items else ""
