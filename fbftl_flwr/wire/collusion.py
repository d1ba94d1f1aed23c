"""Colluding attackers, who replace their replies once a round's honest ones are known.

Whoever runs the audit plays this part, on every engine, so no honest update is sent anywhere.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from fbftl_flwr.aggregators.base import Layout, Sender, Updates
from fbftl_flwr.aggregators.matrix import Differences, Floats
from fbftl_flwr.attacks.updates import AttackRound, Goal, UpdateAttack
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import RunError, brief
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.wire.combine import Combiner

# From each sender's update to the step that a copy of the server would take.
Probe = Callable[[Mapping[Sender, Floats]], Floats]


class Exchange(NamedTuple):
    """One training round, before the server aggregates it."""

    round: int
    sent: Arrays
    layout: Layout  # The trainable arrays; attackers send the others as they trained them.
    replies: Mapping[Sender, Arrays]  # The well-formed ones.

    def update(self, arrays: Arrays) -> Floats:
        return np.subtract(self.layout.flatten(arrays), self.layout.flatten(self.sent), dtype="f4")

    def reply(self, sender: Sender, update: Floats) -> Arrays:
        """The sender's arrays, had it made this update."""
        own = self.replies[sender]
        return own | {
            name: np.asarray(
                self.sent[name] + update[span].reshape(own[name].shape), own[name].dtype
            )
            for name, span in self.layout.spans.items()
        }


@dataclass(frozen=True)
class Collusion:
    attack: UpdateAttack
    attackers: Collection[Sender]
    knowledge: Literal["full", "own"] = "full"
    seed: int = 0
    backdoor: bool = False

    def rewrite(
        self,
        exchange: Exchange,
        probe: Probe,
        memory: Arrays,
        goal: Callable[[], Goal | None] = lambda: None,
        clean: Sequence[Arrays] = (),
    ) -> dict[Sender, Arrays]:
        """The replies that the attack changed. `memory` is edited, and wanted in the next round.

        Attackers who poison their data and cannot see the honest updates also train on clean data;
        `clean` holds those replies.
        """
        updates = {sender: exchange.update(own) for sender, own in exchange.replies.items()}
        theirs = [sender for sender in updates if sender in self.attackers]
        others = [sender for sender in updates if sender not in self.attackers]
        if not theirs:
            return {}
        own = np.stack([updates[sender] for sender in theirs])
        rng = derive_rng(self.seed, "collusion", exchange.round)
        if self.knowledge == "full" and others:
            honest = np.stack([updates[sender] for sender in others])
        else:
            honest = np.stack([exchange.update(arrays) for arrays in clean]) if clean else own
            updates |= zip(others, _stand_ins(honest, len(others), rng), strict=True)

        def step_for(rows: Floats) -> Floats:
            sent = np.broadcast_to(np.asarray(rows, np.float32), own.shape)
            return probe(updates | dict(zip(theirs, sent, strict=True)))

        seen = AttackRound(honest, own, len(updates), step_for, rng, memory, goal, self.backdoor)
        try:
            rows = np.broadcast_to(self.attack.craft(seen), own.shape)
        except Exception as error:  # A crashed attacker must not pass for a defeated one.
            raise RunError(
                f"attack.update failed in round {exchange.round}: {brief(error)}"
            ) from error
        changed = zip(theirs, rows, (rows != own).any(axis=1), strict=True)
        return {sender: exchange.reply(sender, row) for sender, row, new in changed if new}


def _stand_ins(known: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Guesses at the honest updates, with the mean and the spread of those that attackers know."""
    noise = rng.standard_normal((count, known.shape[1]), np.float32)
    return np.asarray(known.mean(axis=0) + known.std(axis=0, ddof=int(len(known) > 1)) * noise)


def rule_probe(
    combiner: Combiner, exchange: Exchange, counts: Mapping[Sender, float], state: Arrays
) -> Probe:
    """Runs a copy of the combiner's rule from `state`, with random draws of its own."""
    weights = combiner.capped([counts[sender] for sender in exchange.replies])

    def probe(updates: Mapping[Sender, Floats]) -> Floats:
        rows = list(updates.values())
        trial = Updates(
            Differences.of(rows),
            *(list(updates), weights.copy(), exchange.sent, exchange.layout, exchange.round),
            derive_rng(combiner.seed, "probe", exchange.round),
            *(copy.deepcopy(state), combiner.server),
        )
        return np.asarray(copy.deepcopy(combiner.aggregator).aggregate(trial).update)

    return probe


def arrays_probe(exchange: Exchange, aggregate: Callable[[dict[Sender, Arrays]], Arrays]) -> Probe:
    """For any server: `aggregate` gives the next global arrays of a fresh copy of it."""

    def probe(updates: Mapping[Sender, Floats]) -> Floats:
        replies = {sender: exchange.reply(sender, row) for sender, row in updates.items()}
        return exchange.update(aggregate(replies))

    return probe
