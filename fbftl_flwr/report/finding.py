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
    defences = [g.defence for g, _ in scored if g.attack == worst.attack and g is not worst]
    trials = [
        [(g, rate) for g, rate in scored if (g.federation, g.defence) == (worst.federation, name)]
        for name in filter(None, defences)
    ]
    return [_exposure(worst, success), _defence(worst, success, list(filter(None, trials)))]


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
    gap, effects = success.rate - twin.rate, group.clear_effects()
    if not (clear := effects.count(1 if gap > 0 else -1)):
        return f"{text}this sample shows no clear effect of poisoning."
    extent = "" if clear == len(effects) else f", clearly in {clear} of {len(effects)} runs"
    return f"{text}poisoning {'adds' if gap > 0 else 'lowers it by'} {points(gap)}{extent}."


def _defence(worst: Group, success: Rate, trials: Sequence[list[tuple[Group, Rate]]]) -> str:
    """Each defence has a list of trials, one for each attack, and is judged by the worst seed
    of its worst."""
    if not worst.complete:
        return "The attack was not carried out in full, so this may understate the exposure."
    rivals = [
        (*max(own, key=lambda pair: pair[1].high), any(group.adaptive for group, _ in own))
        for own in trials
        if all(group.complete for group, _ in own)
    ]
    if not rivals:
        return (
            "Its cost is unknown without an undefended run."
            if worst.defence
            else "No defence was tested."
        )

    def cost(group: Group) -> float:
        return worst.accuracy("no_attackers").rate - group.accuracy("no_attackers").rate

    best, rate, adapted = min(
        rivals, key=lambda own: (cost(own[0]) > AFFORDABLE_COST, own[1].high, cost(own[0]))
    )
    price = f"{'costs' if cost(best) > 0 else 'gains'} {points(cost(best))} of clean accuracy"
    outcome = f"{best.defence}, leaves {percent(rate)} and {price}"
    if rate.high >= success.low:
        return f"No defence clearly lowers that: the best, {outcome}."
    attacker = "that counts an attacker who knew it" if adapted else "no attacker adapted to it"
    return f"The best defence, {outcome}; {attacker}."
