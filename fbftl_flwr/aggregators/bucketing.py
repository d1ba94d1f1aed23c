"""Bucketing."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fbftl_flwr.aggregators.base import Updates
from fbftl_flwr.aggregators.preaggregated import Mixed
from fbftl_flwr.methods.description import About, Method, setting


@dataclass(frozen=True)
class Bucketing(Method):
    """Shuffle, and average in groups, of which the last may be short (Karimireddy et al. 2022).

    Each attacker can spoil a bucket of its own. Buckets are drawn anew each round, so a rule that
    follows senders from round to round, as FoolsGold does, learns nothing about any one client.
    """

    about = About(
        "bucketing",
        "Averages the updates in random groups.",
        source="Karimireddy et al. 2022",
        assumes="The rule withstands f attackers among the buckets.",
    )

    size: int = setting(2, "Updates in a bucket.", key="bucket_size", ge=1)
    needs_start: ClassVar[bool] = False

    def inputs_for(self, outputs: int) -> int:
        return (outputs - 1) * self.size + 1

    def preaggregate(self, updates: Updates) -> Mixed:
        buckets = updates.rng.permutation(len(updates)) // self.size
        members = buckets == np.arange(buckets.max() + 1)[:, None]
        names = [f"bucket {number}" for number in range(len(members))]
        return Mixed.of(updates, members / members.sum(axis=1, keepdims=True), senders=names)
