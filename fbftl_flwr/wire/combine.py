"""From one round's replies to the next global model, for either of Flower's strategy APIs."""

import logging
import math
import secrets
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fbftl_flwr.aggregators.base import (
    Aggregator,
    Combined,
    Layout,
    Sender,
    Server,
    Updates,
    minimum_updates,
)
from fbftl_flwr.aggregators.matrix import Differences, Floats, Layer
from fbftl_flwr.aggregators.mean import Mean
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.cores import map_on_cores
from fbftl_flwr.runtime.errors import InputError, RunError, brief, merge_faults
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.wire import suspicion
from fbftl_flwr.wire.buffers import cast, combine_buffer, find_buffers, repair_variances
from fbftl_flwr.wire.checks import BadReplyError, check_arrays, check_count
from fbftl_flwr.wire.drift import agreed_shapes, follow_types
from fbftl_flwr.wire.suspicion import RandomColumns

log = logging.getLogger(__name__)

# Checking a smaller model is mostly Python, which threads do not speed up.
THREADED_VALUES = 10**6

# Takes a reply's arrays and the model, and raises `BadReplyError`.
FurtherCheck = Callable[[Arrays, Arrays], None]


@dataclass(frozen=True)
class Reply:
    sender: Sender
    arrays: Mapping[str, bytes] | None = None
    count: object = None
    error: str | None = None
    fault: str | None = None  # A reason to reject it that the caller has found.


@dataclass
class RoundRecord:
    """What became of each client that was sampled."""

    round: int
    sampled: list[Sender]
    shares: dict[Sender, float] = field(default_factory=dict)  # Of those that passed the checks.
    counts: dict[Sender, float] = field(default_factory=dict)  # After the cap.
    rejected: dict[Sender, str] = field(default_factory=dict)
    failed: dict[Sender, str] = field(default_factory=dict)  # An error came in place of a reply.
    missing: list[Sender] = field(default_factory=list)
    abstained: list[Sender] = field(default_factory=list)
    capped: list[Sender] = field(default_factory=list)
    note: str = ""
    evidence: dict[Sender, float] = field(default_factory=dict)  # This round's part of a score.
    excluded: list[Sender] = field(default_factory=list)  # As suspects, with a share of zero.

    @property
    def faults(self) -> dict[Sender, str]:
        return merge_faults(self.rejected, self.failed, self.missing)


class Combiner:
    """Checks each reply alone, runs the aggregator on the good ones, and keeps the records."""

    def __init__(
        self,
        aggregator: Aggregator,
        *,
        buffers: Collection[str | int] | None = None,
        count_cap: float = 10.0,
        min_replies: int | None = None,
        seed: int | None = None,
        server: Server | None = None,
        exclude_suspects: bool = False,
    ) -> None:
        if not count_cap >= 1:
            raise InputError(f"count_cap must be at least 1, but is {count_cap}")
        self.aggregator = aggregator
        self.server = server
        self.buffers = buffers
        self.count_cap = count_cap
        self.min_replies = min_replies
        self.exclude_suspects = exclude_suspects
        self.seed = secrets.randbits(63) if seed is None else seed
        self.state: Arrays = {}
        self.history: list[RoundRecord] = []

    @property
    def aggregator(self) -> Aggregator:
        return self._aggregator

    @aggregator.setter
    def aggregator(self, rule: Aggregator) -> None:
        if isinstance(rule, type) or not isinstance(rule, Aggregator):
            raise InputError(f"expected an aggregator, such as Median(), but got {rule!r}")
        self._aggregator = rule

    @property
    def robust(self) -> bool:
        """Under the plain mean, buffers and metrics are plain means too, as they are in Flower."""
        return not isinstance(self.aggregator, Mean)

    @property
    def fewest_replies(self) -> int:
        return max(minimum_updates(self.aggregator), self.min_replies or 1)

    @property
    def suspicion(self) -> dict[Sender, float]:
        return suspicion.scores_of(record.evidence for record in self.history)

    def layout(self, model: Arrays, integers: Collection[str]) -> Layout:
        """The trainable arrays. Integer arrays are buffers whatever the list says."""
        buffers = find_buffers(model, self.buffers).union(integers)
        shapes = {name: array.shape for name, array in model.items() if name not in buffers}
        if not sum(map(math.prod, shapes.values())):
            raise InputError("the model has no trainable array; weights must be floating-point")
        return Layout(shapes)

    def capped(self, counts: Sequence[float]) -> Floats:
        """The lower median, since the mean of two middle counts can be inflated by one of them."""
        return np.minimum(counts, self.count_cap * statistics.median_low(counts))

    def screen(
        self,
        server_round: int,
        model: Arrays,
        sampled: Sequence[Sender],
        replies: Sequence[Reply],
        further_check: FurtherCheck | None = None,
        *,
        summed: bool = False,
    ) -> tuple[Arrays, dict[Sender, Arrays]]:
        """Begin the round's record. Returns the model in the replies' form, and the good ones.

        If each reply holds the `summed` arrays of all, it says nothing of its client, and is
        already weighted by the claimed counts, so that a cap would only falsify the shares.
        """
        record = RoundRecord(server_round, sorted(sampled))
        self.history.append(record)
        accepted, sample = self._check_each(record, model, replies, further_check)
        clients = len(replies) + len(record.missing)
        if 2 * len(record.rejected) > clients:
            model = self._model_of_replies(model, replies, clients)
            record.rejected, record.counts, record.abstained = {}, {}, []
            accepted, sample = self._check_each(record, model, replies, further_check)
        for sender, reason in record.faults.items():
            log.warning("Round %d: left out client %s: %s", server_round, sender, reason)
        self._require_quorum(record, len(accepted))
        if not summed:
            self._gather_evidence(record, model, accepted, sample)
            if self.exclude_suspects:
                self._exclude(record, accepted)
            self._cap(record)
        return model, accepted

    def combine(
        self, server_round: int, model: Arrays, sampled: Sequence[Sender], replies: Sequence[Reply]
    ) -> Arrays:
        return self.run_rule(*self.screen(server_round, model, sampled, replies))

    def run_rule(self, model: Arrays, accepted: dict[Sender, Arrays]) -> Arrays:
        """The next model, from what `screen` has just returned."""
        record = self.history[-1]
        model, integers = follow_types(model, list(accepted.values()))
        layout = self.layout(model, integers)
        counts = np.array(list(record.counts.values()))
        rng = derive_rng(self.seed, "aggregation", record.round)
        updates = Updates(
            Differences(_layers(model, layout, accepted)),
            list(accepted),
            counts,
            model,
            layout,
            record.round,
            rng,
            self.state,
            self.server,
        )
        combined = self.aggregator.aggregate(updates)
        self._check_output(combined, updates)
        self.state, record.note = combined.state, combined.note
        record.shares = dict(zip(accepted, map(float, combined.shares), strict=True))
        record.shares |= dict.fromkeys(record.excluded, 0.0)
        result = self._apply(combined, model, layout, list(accepted.values()))
        if repaired := repair_variances(result, model, list(accepted.values()), self.buffers):
            remark = f"kept {len(repaired)} likely variance arrays from turning negative"
            record.note = "; ".join(filter(None, [record.note, f"{remark} (see buffers=)"]))
        if record.note:
            log.info("Round %d: %s", record.round, record.note)
        return result

    def _model_of_replies(self, model: Arrays, replies: Sequence[Reply], clients: int) -> Arrays:
        """Flower lets clients return other arrays than they got: a part, or a first model."""
        shapes = agreed_shapes([reply.arrays for reply in replies], clients)
        if not shapes:
            return model
        new = [name for name in shapes if name not in model or model[name].shape != shapes[name]]
        if new and getattr(self.aggregator, "needs_start", True):
            raise RunError(
                f"{type(self.aggregator).__name__} measures updates from the global model, which "
                f"has no array {brief(new[0], 80)} of shape {shapes[new[0]]} as the replies do; "
                "start from arrays with the clients' names and shapes"
            )
        return {
            name: np.zeros(shape, np.float32) if name in new else model[name]
            for name, shape in shapes.items()
        }

    def _check_each(
        self,
        record: RoundRecord,
        model: Arrays,
        replies: Sequence[Reply],
        further_check: FurtherCheck | None,
    ) -> tuple[dict[Sender, Arrays], RandomColumns]:
        times = Counter(reply.sender for reply in replies)
        sample = RandomColumns(model, derive_rng(self.seed, "evidence", record.round))
        record.missing = [sender for sender in record.sampled if sender not in times]

        def check(reply: Reply) -> tuple[Arrays, float] | BadReplyError | None:
            try:
                if times[reply.sender] > 1:
                    raise BadReplyError("more than one reply")
                if not (count := check_count(reply.count)):
                    return None
                arrays = check_arrays(reply.arrays, model)
                if reply.fault:
                    raise BadReplyError(reply.fault)
                if further_check:
                    further_check(arrays, model)
                sample.add(reply.sender, arrays)
                return arrays, count
            except BadReplyError as error:
                return error

        ordered = sorted(replies, key=lambda reply: reply.sender)
        record.failed = {reply.sender: reply.error for reply in ordered if reply.error is not None}
        answers = [reply for reply in ordered if reply.error is None]
        large = sum(array.size for array in model.values()) > THREADED_VALUES
        verdicts = map_on_cores(check, answers) if large else map(check, answers)
        accepted = {}
        for reply, verdict in zip(answers, verdicts, strict=True):
            if verdict is None:
                record.abstained.append(reply.sender)
            elif isinstance(verdict, BadReplyError):
                record.rejected[reply.sender] = str(verdict)
            else:
                accepted[reply.sender], record.counts[reply.sender] = verdict
        return accepted, sample

    def _require_quorum(self, record: RoundRecord, usable: int) -> None:
        half = math.ceil((len(record.sampled) - len(record.abstained)) / 2)
        needed = max(1, minimum_updates(self.aggregator), self.min_replies or half)
        if usable >= needed:
            return
        causes = [f"client {sender}: {reason}" for sender, reason in record.faults.items()][:3]
        if record.abstained:
            causes.append(f"{len(record.abstained)} had no examples")
        raise RunError(
            f"Round {record.round}: {usable} of {len(record.sampled)} replies were usable, but it "
            f"takes {needed} ({'; '.join(causes) or 'too few clients were sampled'})"
        )

    def _gather_evidence(
        self,
        record: RoundRecord,
        model: Arrays,
        accepted: dict[Sender, Arrays],
        sample: RandomColumns,
    ) -> None:
        if len(accepted) >= suspicion.FEWEST_UPDATES:
            _, integers = follow_types(model, list(accepted.values()))
            names = self.layout(model, integers).shapes
            evidence = suspicion.evidence_of([sample.updates(name, accepted) for name in names])
            record.evidence = dict(zip(accepted, evidence, strict=True))
        record.evidence |= dict.fromkeys(record.rejected, suspicion.MOST_EVIDENCE)

    def _exclude(self, record: RoundRecord, accepted: dict[Sender, Arrays]) -> None:
        """Most replies always stay, and as many as the rule needs."""
        spare = len(accepted) - max(self.fewest_replies, len(accepted) // 2 + 1)
        suspects = [each for each in suspicion.suspects_among(self.suspicion) if each in accepted]
        record.excluded = suspects[:spare]
        for sender in record.excluded:
            log.warning("Round %d: left out client %s as a suspect", record.round, sender)
            del accepted[sender], record.counts[sender]

    def _cap(self, record: RoundRecord) -> None:
        counts = self.capped(list(record.counts.values()))
        for (sender, claimed), count in zip(record.counts.items(), counts.tolist(), strict=True):
            if count < claimed:
                record.capped.append(sender)
                log.warning(
                    "Round %d: client %s claimed %g examples; capped at %g",
                    *(record.round, sender, claimed, count),
                )
            record.counts[sender] = count

    def _check_output(self, combined: Combined, updates: Updates) -> None:
        name = type(self.aggregator).__name__
        if (np.shape(combined.shares) + np.shape(combined.update)) != (
            len(updates),
            updates.differences.width,
        ):
            raise RunError(f"{name} must return one value a coordinate and one share a client")
        if not (np.isfinite(combined.update).all() and np.isfinite(combined.shares).all()):
            raise RunError(f"{name} returned non-finite values in round {updates.round}")

    def _apply(
        self, combined: Combined, model: Arrays, layout: Layout, accepted: list[Arrays]
    ) -> Arrays:
        spans = layout.spans
        shares = np.asarray(combined.shares)
        result = {}
        for name, old in model.items():
            if name in spans:
                new = old + combined.update[spans[name]].reshape(old.shape)
            else:
                values = [arrays[name] for arrays in accepted]
                new = combine_buffer(name, old, values, shares, robust=self.robust)
            result[name] = cast(np.asarray(new), old.dtype)
        return result


def _layers(model: Arrays, layout: Layout, accepted: dict[Sender, Arrays]) -> list[Layer]:
    return [
        Layer(model[name].ravel(), [arrays[name].ravel() for arrays in accepted.values()])
        for name in layout.shapes
    ]
