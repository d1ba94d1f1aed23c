"""From one round's replies to the next global model, for either of Flower's strategy APIs."""

import logging
import math
import secrets
import statistics
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.averages import Mean
from fbftl_flwr.aggregators.base import (
    Aggregator,
    Combined,
    Layout,
    Sender,
    Updates,
    minimum_updates,
)
from fbftl_flwr.aggregators.matrix import Differences, Floats, Layer
from fbftl_flwr.cores import map_on_cores
from fbftl_flwr.errors import InputError, RunError
from fbftl_flwr.hashing import Arrays
from fbftl_flwr.seeding import derive_rng
from fbftl_flwr.wire.checks import BadReplyError, check_arrays, check_count

log = logging.getLogger(__name__)

BUFFER_ENDINGS = ("running_mean", "running_var")
# Checking a smaller model is mostly Python, which threads do not speed up.
THREADED_VALUES = 10**6


@dataclass(frozen=True)
class Reply:
    sender: Sender
    arrays: Mapping[str, bytes] | None = None
    count: object = None
    error: str | None = None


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

    @property
    def faults(self) -> dict[Sender, str]:
        return self.rejected | self.failed | dict.fromkeys(self.missing, "no reply by the deadline")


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
    ) -> None:
        if isinstance(aggregator, type) or not isinstance(aggregator, Aggregator):
            raise InputError(f"expected an aggregator, such as Median(), but got {aggregator!r}")
        if not count_cap >= 1:
            raise InputError(f"count_cap must be at least 1, but is {count_cap}")
        self.aggregator = aggregator
        self.buffers = buffers
        self.count_cap = count_cap
        self.min_replies = min_replies
        self.seed = secrets.randbits(63) if seed is None else seed
        self.state: Arrays = {}
        self.history: list[RoundRecord] = []

    def layout(self, model: Arrays) -> Layout:
        """The trainable arrays. Integer arrays are buffers whatever the list says."""
        names = list(model)
        if self.buffers is None:
            buffers = {name for name in names if name.endswith(BUFFER_ENDINGS)}
        else:
            known: dict[str | int, str] = dict(enumerate(names))
            known |= {name: name for name in names}
            if unknown := [key for key in self.buffers if key not in known]:
                raise InputError(f"buffers: the model has no array {unknown[0]!r}")
            buffers = {known[key] for key in self.buffers}
        floats = [name for name in names if model[name].dtype.kind == "f"]
        shapes = {name: model[name].shape for name in floats if name not in buffers}
        if not sum(map(math.prod, shapes.values())):
            raise InputError("the model has no trainable array")
        return Layout(shapes)

    def capped(self, counts: Sequence[float]) -> Floats:
        """The lower median, since the mean of two middle counts can be inflated by one of them."""
        return np.minimum(counts, self.count_cap * statistics.median_low(counts))

    def combine(
        self, server_round: int, model: Arrays, sampled: Sequence[Sender], replies: Sequence[Reply]
    ) -> Arrays:
        record = RoundRecord(server_round, sorted(sampled))
        self.history.append(record)
        layout = self.layout(model)
        accepted = self._screen(record, model, replies)
        for sender, reason in record.faults.items():
            log.warning("Round %d: left out client %s: %s", server_round, sender, reason)
        self._require_quorum(record, len(accepted))
        counts = self._weigh(record)
        rng = derive_rng(self.seed, "aggregation", server_round)
        layers = [
            Layer(model[name].ravel(), [arrays[name].ravel() for arrays in accepted.values()])
            for name in layout.shapes
        ]
        updates = Updates(
            Differences(layers),
            list(accepted),
            counts,
            model,
            layout,
            server_round,
            rng,
            self.state,
        )
        combined = self.aggregator.aggregate(updates)
        self._check_output(combined, updates)
        self.state, record.note = combined.state, combined.note
        record.shares = dict(zip(accepted, map(float, combined.shares), strict=True))
        if combined.note:
            log.info("Round %d: %s", server_round, combined.note)
        return self._apply(combined, model, layout, list(accepted.values()))

    def _screen(
        self, record: RoundRecord, model: Arrays, replies: Sequence[Reply]
    ) -> dict[Sender, Arrays]:
        times = Counter(reply.sender for reply in replies)
        record.missing = [sender for sender in record.sampled if sender not in times]

        def check(reply: Reply) -> tuple[Arrays, float] | BadReplyError | None:
            try:
                if times[reply.sender] > 1:
                    raise BadReplyError("more than one reply")
                count = check_count(reply.count)
                return (check_arrays(reply.arrays, model), count) if count else None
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
        return accepted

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

    def _weigh(self, record: RoundRecord) -> Floats:
        counts = self.capped(list(record.counts.values()))
        for (sender, claimed), count in zip(record.counts.items(), counts.tolist(), strict=True):
            if count < claimed:
                record.capped.append(sender)
                log.warning(
                    "Round %d: client %s claimed %g examples; capped at %g",
                    *(record.round, sender, claimed, count),
                )
            record.counts[sender] = count
        return counts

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
        """Buffers are averaged under the plain mean; otherwise one client must not decide them."""
        spans = layout.spans
        shares = np.asarray(combined.shares)
        admitted = [arrays for arrays, share in zip(accepted, shares, strict=True) if share > 0]
        result = {}
        for name, old in model.items():
            if name in spans:
                new = old + combined.update[spans[name]].reshape(old.shape)
            elif not admitted:
                new = old
            else:
                values = np.array([arrays[name] for arrays in admitted], dtype=float)
                if isinstance(self.aggregator, Mean):
                    new = np.average(values, axis=0, weights=shares[shares > 0])
                else:
                    new = np.median(values, axis=0)
            result[name] = _cast(np.asarray(new), old.dtype)
        return result


def _cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Saturate, so that a half-precision weight cannot round to infinity."""
    if values.dtype == dtype:
        return values
    if dtype.kind == "f":
        values = np.clip(values, np.finfo(dtype).min, np.finfo(dtype).max)
    elif dtype.kind == "b":
        values = np.rint(values)
    else:
        values = np.rint(np.minimum(values, np.nextafter(float(np.iinfo(dtype).max), 0)))
    return np.asarray(values).astype(dtype)
