"""Checks that the two runs measured the app as it is, and the twin was a true control."""

from collections.abc import Iterator

from fbftl_flwr.app_audit.nodes import Observed
from fbftl_flwr.app_audit.recording import UNREACHED, Recording
from fbftl_flwr.app_audit.subject import Subject
from fbftl_flwr.runtime.errors import InputError

# How far the network's inputs in training may lie from the test images', as a share of their range.
RANGE_TOLERANCE = 0.25


def require_arrival(twin: Recording, attacked: Recording) -> None:
    """A node starts its first poisoned round as it did in the twin, so its reply must differ."""
    for ours, theirs in zip(attacked.rounds, twin.rounds, strict=False):
        if nodes := [node for node in ours.poisoned if node in ours.replies]:
            if all(ours.replies[node] == theirs.replies.get(node) for node in nodes):
                raise InputError(UNREACHED.format("poisoned batches did not change any reply"))
            return


def doubts(subject: Subject, twin: Recording, attacked: Recording) -> Iterator[str]:
    """With any of these, an attack that fails shows nothing."""
    observed = [each for played in attacked.rounds for each in played.observed.values()]
    if expected := subject.images.encoding.value_range(subject.test[:1000]):
        yield from _other_range(observed, *expected)
    if twin.names.unsent and not any(each.called for each in observed):
        yield (
            "The app sends only part of the network, and no client was seen to call the whole of "
            "it. The rest is as app.model made it, which may not be as the clients hold it."
        )
    if twin.changed_between_rounds:
        yield (
            "The app changes its model after the strategy has aggregated it. The scores are of "
            "the strategy's result."
        )
    if not _same_until_the_attack(twin, attacked):
        yield (
            "Honest nodes replied differently in the two runs before any attack, so the app has "
            "randomness that we could not seed. Part of each difference from the twin is chance."
        )


def _other_range(observed: list[Observed], low: float, high: float) -> Iterator[str]:
    fed = [each.fed for each in observed if each.fed]
    loaded = [each.loaded for each in observed if each.loaded]
    for what, ranges in (("the network is fed", fed), ("its loader gives", loaded)):
        least, most = (min(min(ranges)), max(map(max, ranges))) if ranges else (low, high)
        if max(abs(least - low), abs(most - high)) > RANGE_TOLERANCE * (high - low):
            yield (
                f"In training, {what} values from {least:.3g} to {most:.3g}, but app.test's run "
                f"from {low:.3g} to {high:.3g}. If the app scales its images after loading them, "
                "these figures are wrong: app.test must give images as its training loader does, "
                "and app.model must do that scaling."
            )
            break


def _same_until_the_attack(twin: Recording, attacked: Recording) -> bool:
    attackers = attacked.scenario.attackers
    for ours, theirs in zip(attacked.rounds, twin.rounds, strict=False):
        attacks = ours.record.round in attacked.scenario.attack_rounds
        honest = [{n: d for n, d in r.replies.items() if n >= attackers} for r in (ours, theirs)]
        if honest[0] != honest[1] and not (attacks and ours.summed):
            return False
        if attacks:
            break
    return True
