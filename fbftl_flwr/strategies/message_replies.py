"""Reading replies and their metrics on Flower's message API."""

import logging
from collections.abc import Callable, Iterable, Sequence

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from fbftl_flwr.wire.checks import BadReplyError, check_count
from fbftl_flwr.wire.combine import Combiner, Reply
from fbftl_flwr.wire.failures import describe_failure
from fbftl_flwr.wire.flower_internals import is_default_metrics_function
from fbftl_flwr.wire.metrics import average_metrics, call_guarded

log = logging.getLogger(__name__)

MetricsFn = Callable[[list[RecordDict], str], MetricRecord]
CountOf = Callable[[RecordDict], object]


def read_replies(
    replies: Iterable[Message], sent: Sequence[Message], arrays_key: str, count_of: CountOf
) -> list[Reply]:
    # The SuperLink answers for a dead node under its own id, so go by the message answered.
    asked = {message.metadata.message_id: message.metadata.dst_node_id for message in sent}
    parsed = []
    for message in replies:
        sender, answered = message.metadata.src_node_id, message.metadata.reply_to_message_id
        if message.has_error():
            sender = asked.get(answered, sender) if answered else sender
            parsed.append(Reply(sender, error=describe_failure(message.error)))
        else:
            arrays = _encoded_arrays(message.content, arrays_key)
            parsed.append(Reply(sender, arrays, count_of(message.content)))
    return parsed


def sampled_nodes(sent: Sequence[Message], replies: Sequence[Reply]) -> list[int]:
    nodes = [message.metadata.dst_node_id for message in sent]
    return nodes or [int(reply.sender) for reply in replies]


def usable_evaluations(
    server_round: int, replies: Iterable[Message], count_of: CountOf, combiner: Combiner
) -> tuple[list[Message], list[float]]:
    """The replies, and their capped counts."""
    usable, counts = [], []
    for message in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
        try:
            if message.has_error():
                raise BadReplyError(describe_failure(message.error))
            if count := check_count(count_of(message.content)):
                usable.append(message)
                counts.append(count)
        except BadReplyError as error:
            sender = message.metadata.src_node_id
            log.warning("Round %d: left out %d's evaluation: %s", server_round, sender, error)
    return usable, combiner.capped(counts).tolist() if counts else []


def combine_metrics(
    contents: list[RecordDict], counts: list[float], function: MetricsFn, key: str, *, robust: bool
) -> MetricRecord | None:
    if not contents:
        return None
    if is_default_metrics_function(function):
        reports = [merged_metrics(content) for content in contents]
        averages = average_metrics(reports, counts, robust=robust)
        averages.pop(key, None)
        return MetricRecord(averages)
    for content, count in zip(contents, counts, strict=True):
        set_count(content, key, count)
    return call_guarded(function, contents, key)


def set_count(content: RecordDict, key: str, count: float) -> None:
    for record in content.metric_records.values():
        if record.get(key, count) != count:
            record[key] = count


def merged_metrics(content: RecordDict) -> dict[str, object]:
    # Flower's `metric_records` and `array_records` check every entry again, at each call.
    records = (record for record in content.values() if isinstance(record, MetricRecord))
    return {name: value for record in records for name, value in record.items()}


def _encoded_arrays(content: RecordDict, key: str) -> dict[str, bytes] | None:
    records = {name: own for name, own in content.items() if isinstance(own, ArrayRecord)}
    record = records.popitem()[1] if len(records) == 1 else records.get(key)
    return None if record is None else {name: array.data for name, array in record.items()}
