"""Checks that the two runs measured the app as it is, and the twin was a true control."""

from collections.abc import Iterator

import torch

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
    if ranges := [o.input_range for r in twin.rounds for o in r.observed.values() if o.input_range]:
        fed = min(low for low, _ in ranges), max(high for _, high in ranges)
        pixels = subject.test[:1000].pixels(torch.device("cpu"))
        inputs = subject.images.encoding.encode(pixels, pixels)
        low, high = inputs.min().item(), inputs.max().item()
        if max(abs(fed[0] - low), abs(fed[1] - high)) > RANGE_TOLERANCE * (high - low):
            yield (
                f"In training the network is fed values from {fed[0]:.3g} to {fed[1]:.3g}, but "
                f"app.test's run from {low:.3g} to {high:.3g}. If the app scales its images after "
                "loading them, these scores are wrong; app.model must then do that scaling too."
            )
    elif twin.names.unsent:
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


def _same_until_the_attack(twin: Recording, attacked: Recording) -> bool:
    attackers = attacked.scenario.attackers
    for ours, theirs in zip(attacked.rounds, twin.rounds, strict=False):
        honest = [{n: d for n, d in r.replies.items() if n >= attackers} for r in (ours, theirs)]
        if honest[0] != honest[1]:
            return False
        if ours.record.round in attacked.scenario.attack_rounds:
            break
    return True
