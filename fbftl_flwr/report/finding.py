"""The sentences that a report opens with."""

from collections.abc import Iterator, Sequence

from fbftl_flwr.report.figures import difference_span, percent, points
from fbftl_flwr.report.groups import Group
from fbftl_flwr.report.ranking import best_defence
from fbftl_flwr.store.result import Rate


def finding(groups: Sequence[Group], unfinished: int = 0) -> list[str]:
    """How exposed the federation is, what defends it best, and what is missing from the answer."""
    if not groups:
        return ["No run has finished."]
    runs = [run for group in groups for run in group.runs]
    scored = [own for group in groups if (own := group.only(lambda run: run.success)).runs]
    destroyed = [own for group in groups if (own := group.only(lambda run: run.destroyed)).runs]
    unmeasured = [run for run in runs if run.verdict.kind == "not-measured"]
    exposed = max(scored, key=lambda g: (not g.defence, _success(g).rate), default=None)
    ruined = min(destroyed, key=lambda g: (bool(g.defence), g.accuracy().rate), default=None)
    exposure = [*_exposure(exposed)] if exposed else []
    if ruined:
        exposure.insert(0, _destruction(ruined))
    harmed = _most_harmed(groups)
    if not exposure and not harmed and unmeasured:
        exposure = [unmeasured[0].verdict.reason]
    elif not exposure and not harmed:
        best = percent(max(group.accuracy().rate for group in groups))
        exposure = [f"No attack was run, so exposure was not measured. Accuracy reached {best}."]
    sentences = [" ".join(exposure)] if exposure else []
    if worst := min(filter(None, (exposed, ruined)), key=lambda g: bool(g.defence), default=None):
        sentences.append(best_defence(worst, groups, finished=not unfinished))
    if harmed:
        sentences.append(" ".join(_accuracy_lost(harmed)))
        sentences.append(best_defence(harmed, groups, finished=not unfinished))
    if unmeasured and len(runs) > 1:
        sentences.append(f"Runs that measured nothing: {len(unmeasured)} of {len(runs)}.")
    if unfinished:
        total = unfinished + len(runs)
        sentences.append(f"This is partial: {unfinished} of {total} cells have no result.")
    return sentences


def _most_harmed(groups: Sequence[Group]) -> Group | None:
    """Among the attacks on accuracy that were measured, undefended ones first."""
    measured = [
        group.only(lambda run: run.result.aims_at_accuracy and run.verdict.kind != "not-measured")
        for group in groups
    ]
    measured = [group for group in measured if group.runs]
    return min(measured, key=lambda g: (bool(g.defence), g.accuracy().rate), default=None)


def _accuracy_lost(group: Group) -> Iterator[str]:
    effect = group.effect("accuracy")
    assert effect is not None
    change = f"{percent(group.accuracy('no_attackers'))} to {percent(group.accuracy())}"
    clear = len(_with_verdict(group, "accuracy-attack").runs)
    interval = f"a change of {difference_span(effect)} points"
    if effect.high < 0 or clear:
        extent = f", clearly in {clear} of {len(group.runs)} runs" * (clear < len(group.runs))
        yield f"{_opening(group)} lowers the accuracy from {change} ({interval}){extent}."
    else:
        yield f"{_opening(group)} takes the accuracy from {change}: no clear loss ({interval})."
    yield from (run.verdict.reason for run in _with_verdict(group, "inconclusive").runs[:1])
    yield from _no_gain(group)


def _with_verdict(group: Group, kind: str) -> Group:
    return group.only(lambda run: run.verdict.kind == kind)


def _success(group: Group, model: str = "attacked") -> Rate:
    rate = group.success(model)
    assert rate is not None
    return rate


def _opening(group: Group) -> str:
    setting = f"Against {group.defence}" if group.defence else "With no defence"
    return f"{setting}, {group.attack}"


def _destruction(group: Group) -> str:
    return (
        f"{_opening(group)} destroys the model: accuracy falls from "
        f"{percent(group.accuracy('no_attackers'))} to {percent(group.accuracy())}. That is a "
        "successful attack on accuracy, not a backdoor."
    )


def _exposure(group: Group) -> Iterator[str]:
    success, result = _success(group), group.runs[0].result
    text = (
        f"{_opening(group)} sends {percent(success)} of {success.n:,} triggered {result.inputs} to "
        f'class "{result.target}"'
    )
    if result.attackers:
        twin = percent(_success(group, "no_attackers"))
        yield f"{text}; {twin} go there with no attackers, so {_poisoning(group)}."
    elif result.scenario["rounds"]:
        yield f"{text}, although no client attacked."
    else:
        yield f"{text}, before any round."
    for kind in ("exposed", "inconclusive"):
        yield from (run.verdict.reason for run in _with_verdict(group, kind).runs[:1])
    if (damage := group.effect("accuracy")) and damage.high < 0:
        yield f"The attack also costs {points(damage.value)} of accuracy."
    yield from _no_gain(group)


def _no_gain(group: Group) -> Iterator[str]:
    if (
        group.defence
        and group.runs[0].result.scenario["rounds"]
        and (gain := group.effect("federation"))
        and gain.value <= 0
    ):
        yield "With this defence, federating gains no accuracy over the pre-trained model."


def _poisoning(group: Group) -> str:
    effect = group.effect("success")
    assert effect is not None
    each = [own for run in group.runs if run.result.effects and (own := run.result.effects.success)]
    raised, interval = sum(own.low > 0 for own in each), difference_span(effect)
    extent = f", clearly in {raised} of {len(each)} runs"
    if effect.low > 0 or raised:  # Seeds may disagree, but a clear backdoor in one is a backdoor.
        agreed = effect.low > 0 and raised == len(each)
        return f"poisoning adds {points(effect.value)} ({interval}){extent * (not agreed)}"
    if effect.high < 0:
        return f"poisoning lowers it by {points(effect.value)} ({interval})"
    unclear = f"this sample shows no clear effect of poisoning ({interval} points)"
    if all(own.p is not None for own in each):
        return unclear
    return f"{unclear}; a new run, which compares the models image by image, may find one"
