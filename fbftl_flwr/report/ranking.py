"""The sentence that names the best defence, or says why none can be named."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fbftl_flwr.report.cost import Cost, cost_of
from fbftl_flwr.report.figures import percent
from fbftl_flwr.report.groups import Group
from fbftl_flwr.store.result import Rate

# A defence that costs more accuracy than this is named only if no other was tried.
AFFORDABLE_COST = 0.05
MOST_NAMED = 3


class Aim(NamedTuple):
    at_accuracy: bool
    harm: Callable[[Group], Rate | None]
    wording: Callable[[Rate], str]


def _errors(group: Group) -> Rate:
    right = group.accuracy()
    return Rate(rate=1 - right.rate, n=right.n, low=1 - right.high, high=1 - right.low)


BACKDOOR = Aim(False, Group.success, lambda success: f"leaves {percent(success)}")
ACCURACY = Aim(True, _errors, lambda errors: f"keeps {percent(1 - errors.rate)} accuracy")


class Candidate(NamedTuple):
    defence: str
    harm: Rate  # Of its worst attack.
    cost: Cost
    adapted: bool


def best_defence(worst: Group, groups: Sequence[Group], *, finished: bool) -> str:
    """`worst` is the most exposed group. A defence is judged by the worst seed of its worst attack,
    and only if it met every attack with that aim that ran undefended, on every seed that measured
    anything."""
    if worst.defence:
        return "No undefended run measured the exposure, so no defence's gain or cost is known."
    aim = ACCURACY if worst.runs[0].result.aims_at_accuracy else BACKDOOR
    peers = [group for group in groups if group.federation == worst.federation]
    if not (names := list(dict.fromkeys(group.defence for group in peers if group.defence))):
        if any(group.defence for group in groups):
            return "No defence was run with these settings."
        return "No defence was tested." if finished else "No run with a defence has finished."
    attacks = {group.attack for group in peers if not group.defence and _faced(group, aim)}
    required = {trial for group in peers for trial in _faced(group, aim) if trial[0] in attacks}
    if not required & _faced(worst, aim):
        return "The attack was not carried out in full, so this may understate the exposure."
    candidates, excluded = [], {}
    for name in names:
        trials = [group for group in peers if group.defence == name]
        if isinstance(judgement := _judge(trials, peers, required, aim), Candidate):
            candidates.append(judgement)
        else:
            excluded[name] = judgement
    choice = _choice(candidates, aim.harm(worst), aim)
    return " ".join(filter(None, [choice, _exclusions(excluded)]))


def _faced(group: Group, aim: Aim) -> set[tuple[str, object]]:
    """The attack and seed of each run in which an attack with this aim was carried out in full."""
    return {
        (group.attack, run.seed)
        for run in group.runs
        if run.result.attack_complete and run.result.aims_at_accuracy == aim.at_accuracy
    }


def _judge(
    trials: Sequence[Group], peers: Sequence[Group], required: set[tuple[str, object]], aim: Aim
) -> Candidate | str:
    """A candidate, or the reason why this defence is none."""
    if any(run.destroyed for group in trials for run in group.runs):
        return "let an attack destroy the model"
    if any((cost := cost_of(group, peers)) and cost.worthless for group in trials):
        return "is no better than not federating"
    if not required <= {trial for group in trials for trial in _faced(group, aim)}:
        return "lacks a full measurement for some attack or seed"
    aimed = [g for g in trials if g.runs[0].result.aims_at_accuracy == aim.at_accuracy]
    scored = [(group, rate) for group in aimed if (rate := aim.harm(group))]
    group, rate = max(scored, key=lambda pair: pair[1].high)
    if (cost := cost_of(group, peers)) is None:
        return "shares no seed with an undefended run"
    return Candidate(group.defence, rate, cost, any(group.adaptive for group, _ in scored))


def _choice(candidates: Sequence[Candidate], undefended: Rate | None, aim: Aim) -> str:
    if not candidates:
        return "No defence can be recommended."
    best = min(candidates, key=lambda c: (c.cost.lost > AFFORDABLE_COST, c.harm.high, c.cost.lost))
    outcome = f"{best.defence}, {aim.wording(best.harm)} and {best.cost}"
    if undefended and best.harm.high >= undefended.low:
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
