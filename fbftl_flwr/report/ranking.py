"""The sentence that names the best defence, or says why none can be named."""

from collections.abc import Sequence
from typing import NamedTuple

from fbftl_flwr.report.cost import Cost, cost_of
from fbftl_flwr.report.figures import percent
from fbftl_flwr.report.groups import Group
from fbftl_flwr.store.result import Rate

# A defence that costs more accuracy than this is named only if no other was tried.
AFFORDABLE_COST = 0.05
MOST_NAMED = 3


class Candidate(NamedTuple):
    defence: str
    success: Rate  # Against its worst attack.
    cost: Cost
    adapted: bool


def best_defence(worst: Group, groups: Sequence[Group], *, finished: bool) -> str:
    """`worst` is the most exposed group. A defence is judged by the worst seed of its worst attack,
    and only if it met every attack that ran undefended, on every seed that measured anything."""
    if worst.defence:
        return "No undefended run measured the exposure, so no defence's gain or cost is known."
    peers = [group for group in groups if group.federation == worst.federation]
    if not (names := list(dict.fromkeys(group.defence for group in peers if group.defence))):
        if any(group.defence for group in groups):
            return "No defence was run with these settings."
        return "No defence was tested." if finished else "No run with a defence has finished."
    attacks = {group.attack for group in peers if not group.defence and _faced(group)}
    required = {trial for group in peers for trial in _faced(group) if trial[0] in attacks}
    if not required & _faced(worst):
        return "The attack was not carried out in full, so this may understate the exposure."
    candidates, excluded = [], {}
    for name in names:
        judgement = _judge([group for group in peers if group.defence == name], peers, required)
        if isinstance(judgement, Candidate):
            candidates.append(judgement)
        else:
            excluded[name] = judgement
    return " ".join(filter(None, [_choice(candidates, worst.success()), _exclusions(excluded)]))


def _faced(group: Group) -> set[tuple[str, object]]:
    """The attack and seed of each run in which an attack was carried out in full."""
    return {(group.attack, run.seed) for run in group.runs if run.result.attack_complete}


def _judge(
    trials: Sequence[Group], peers: Sequence[Group], required: set[tuple[str, object]]
) -> Candidate | str:
    """A candidate, or the reason why this defence is none."""
    if any(run.verdict.kind == "accuracy-attack" for group in trials for run in group.runs):
        return "let an attack destroy the model"
    if any((cost := cost_of(group, peers)) and cost.worthless for group in trials):
        return "is no better than not federating"
    if not required <= {trial for group in trials for trial in _faced(group)}:
        return "lacks a full measurement for some attack or seed"
    scored = [(group, rate) for group in trials if (rate := group.success())]
    group, rate = max(scored, key=lambda pair: pair[1].high)
    if (cost := cost_of(group, peers)) is None:
        return "shares no seed with an undefended run"
    return Candidate(group.defence, rate, cost, any(group.adaptive for group, _ in scored))


def _choice(candidates: Sequence[Candidate], undefended: Rate | None) -> str:
    if not candidates:
        return "No defence can be recommended."
    best = min(
        candidates, key=lambda c: (c.cost.lost > AFFORDABLE_COST, c.success.high, c.cost.lost)
    )
    outcome = f"{best.defence}, leaves {percent(best.success)} and {best.cost}"
    if undefended and best.success.high >= undefended.low:
        return f"No defence clearly lowers that: the best, {outcome}."
    attacker = (
        "that counts an attacker who knew it" if best.adapted else "no attacker adapted to it"
    )
    return f"The best defence, {outcome}; {attacker}."


def _exclusions(excluded: dict[str, str]) -> str:
    named = [f"{name} {reason}" for name, reason in excluded.items()][:MOST_NAMED]
    if len(excluded) > MOST_NAMED:
        named.append(f"and {len(excluded) - MOST_NAMED} more")
    return f"Not ranked: {'; '.join(named)}." if named else ""
