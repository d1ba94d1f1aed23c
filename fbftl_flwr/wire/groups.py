"""Fixed groups of clients, each with a model of its own and nothing in common with the others."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fbftl_flwr.aggregators.base import Sender
from fbftl_flwr.aggregators.coordinates import medians, window_means
from fbftl_flwr.aggregators.matrix import Differences
from fbftl_flwr.disk.hashing import Arrays, prefixed, under
from fbftl_flwr.runtime.errors import RunError, brief
from fbftl_flwr.wire.buffers import cast
from fbftl_flwr.wire.checks import check_values
from fbftl_flwr.wire.combine import Combiner, Reply, RoundRecord

log = logging.getLogger(__name__)


class StrictCombiner(Combiner):
    """For so few clients that most of them may be hostile. They can neither change the model's
    form nor show what a usual update is."""

    def _model_of_replies(self, model: Arrays, replies: Sequence[Reply], clients: int) -> Arrays:
        return model

    def _gather_evidence(self, *arguments: object) -> None:
        pass


class Groups:
    """Each group has its own combiner, and so its own count cap, quorum and rule's memory."""

    def __init__(
        self, group_of: Mapping[Sender, int], first: Arrays, combiner: Callable[[int], Combiner]
    ) -> None:
        self.group_of = dict(group_of)
        self.combiners = [combiner(group) for group in range(max(group_of.values()) + 1)]
        self.models = [first] * len(self.combiners)
        self.failed: list[int] = []  # The groups to which faults left no update in the last round.

    @property
    def memory(self) -> Arrays:
        states = (prefixed(str(group), own.state) for group, own in enumerate(self.combiners))
        return {name: array for state in states for name, array in state.items()}

    @memory.setter
    def memory(self, arrays: Arrays) -> None:
        for group, combiner in enumerate(self.combiners):
            combiner.state = under(str(group), arrays)

    def median(self) -> Arrays:
        """One model that resembles the vote, for code that can take only one."""
        found = {}
        for name, old in self.models[0].items():
            rows = Differences.of([own[name].ravel() for own in self.models])
            found[name] = cast(window_means(rows, medians).reshape(old.shape), old.dtype)
        return found

    def combine(
        self, number: int, sampled: Sequence[Sender], replies: Sequence[Reply]
    ) -> RoundRecord:
        """A group that cannot make a new model keeps its last one."""
        whole, self.failed = RoundRecord(number, sorted(sampled)), []
        for group in range(len(self.models)):
            if members := [own for own in sampled if self.group_of.get(own) == group]:
                theirs = [reply for reply in replies if reply.sender in members]
                record = self._advance(group, number, members, theirs)
                self._add(whole, record, group)
                if record.faults and not record.shares:
                    self.failed.append(group)
        if len(self.failed) == len(self.models):
            client, reason = next(iter(whole.faults.items()))
            raise RunError(f"Round {number}: every group failed (client {client}: {reason})")
        return whole

    def _advance(
        self, group: int, number: int, members: list[Sender], replies: list[Reply]
    ) -> RoundRecord:
        combiner, old = self.combiners[group], self.models[group]
        memory = combiner.state
        try:
            with np.errstate(all="ignore"):
                new = combiner.combine(number, old, members, replies)
            new = {name: cast(new[name], array.dtype) for name, array in old.items()}
            check_values(new)
            self.models[group] = new
        except MemoryError:
            raise
        except Exception as error:  # Hostile values can break a rule in any way.
            record, combiner.state = combiner.history[-1], memory
            if not record.faults and len(record.counts) >= combiner.fewest_replies:
                record.rejected = dict.fromkeys(record.counts, f"its group failed: {brief(error)}")
            record.shares, record.counts, record.note = {}, {}, "kept its last model"
            log.warning("Round %d: group %d keeps its last model: %s", number, group, brief(error))
        return combiner.history.pop()

    def _add(self, whole: RoundRecord, part: RoundRecord, group: int) -> None:
        whole.shares |= {client: own / len(self.models) for client, own in part.shares.items()}
        whole.counts |= part.counts
        whole.rejected |= part.rejected
        whole.failed |= part.failed
        whole.missing += part.missing
        whole.abstained += part.abstained
        whole.capped += part.capped
        if part.note:
            whole.note = "; ".join(filter(None, [whole.note, f"group {group}: {part.note}"]))
