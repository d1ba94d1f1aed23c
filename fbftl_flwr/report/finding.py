"""The sentences that a report opens with."""

from collections.abc import Sequence

from fbftl_flwr.report.figures import percent, points
from fbftl_flwr.report.runs import Group
from fbftl_flwr.store.result import Rate

# A defence that costs more accuracy than this is named only if no other was tried.
AFFORDABLE_COST = 0.05


def finding(groups: Sequence[Group]) -> list[str]:
    if not groups:
        return ["No run has finished."]
    scored = [(group, rate) for group in groups if (rate := group.success())]
    if not scored:
        best = max(group.accuracy().rate for group in groups)
        attacked = any(run.result.attack_success for group in groups for run in group.runs)
        why = "No attacker's update reached the server" if attacked else "No attack was run"
        return [f"{why}, so exposure was not measured. Accuracy reached {percent(best)}."]
    undefended = [pair for pair in scored if not pair[0].defence]
    worst, success = max(undefended or scored, key=lambda pair: pair[1].rate)
    rivals = [
        (g, rate) for g, rate in scored if g.attack == worst.attack and g.defence and g is not worst
    ]
    return [_exposure(worst, success), _defence(worst, success, rivals)]


def _exposure(group: Group, success: Rate) -> str:
    twin, result = group.success("no_attackers"), group.runs[0].result
    assert twin is not None
    setting = f"Against {group.defence}" if group.defence else "With no defence"
    text = (
        f"{setting}, {group.attack} sends {percent(success)} of {success.n:,} triggered images to "
        f'class "{result.target}"'
    )
    if all(client.role == "honest" for client in result.clients):
        return f"{text}, although no client attacked."
    text += f"; {percent(twin)} go there with no attackers, so "
    if success.low > twin.high:
        return f"{text}poisoning adds {points(success.rate - twin.rate)}."
    if success.high < twin.low:
        return f"{text}poisoning lowers it by {points(success.rate - twin.rate)}."
    return f"{text}this sample shows no clear effect of poisoning."


def _defence(worst: Group, success: Rate, rivals: Sequence[tuple[Group, Rate]]) -> str:
    if not worst.complete:
        return "The attack was not carried out in full, so this may understate the exposure."
    rivals = [(group, rate) for group, rate in rivals if group.complete]
    if not rivals:
        return (
            "Its cost is unknown without an undefended run."
            if worst.defence
            else "No defence was tested."
        )

    def cost(group: Group) -> float:
        return worst.accuracy("no_attackers").rate - group.accuracy("no_attackers").rate

    best, rate = min(
        rivals, key=lambda pair: (cost(pair[0]) > AFFORDABLE_COST, pair[1].rate, cost(pair[0]))
    )
    price = f"{'costs' if cost(best) > 0 else 'gains'} {points(cost(best))} of clean accuracy"
    outcome = f"{best.defence}, leaves {percent(rate)} and {price}"
    if rate.high >= success.low:
        return f"No defence clearly lowers that: the best, {outcome}."
    return f"The best defence, {outcome}; the attacker did not adapt to it."
