"""A Flower `Message` as a row of gRPC frames.

Large arrays follow the rest as frames of their own. Protobuf would copy each of them several times
at both ends, whereas this way every client is sent the very bytes that the strategy holds.
"""

import json
from collections.abc import Iterator

from flwr.app import Array, ArrayRecord, Message, RecordDict

from fbftl_flwr.wire.flower_internals import message_from_bytes, message_to_bytes

SERVICE, METHOD = "fbftl.Federation", "Join"
FINISHED = b"finished"  # The server's last frame in a run that ended well.
OWN_FRAME_BYTES = 2**18


class TooLargeError(ValueError):
    """Its text begins as gRPC's own refusal of one large frame does."""


def to_frames(message: Message) -> list[bytes]:
    """The first frame lists the arrays that follow, on one line, and then holds all the rest."""
    if message.has_error():
        return [b"[]\n" + message_to_bytes(message)]
    listed, frames, rest = [], [], RecordDict(dict(message.content))
    for record_name, record in message.content.array_records.items():
        arrays = dict(record)
        for name, array in record.items():
            if len(array.data) >= OWN_FRAME_BYTES:
                listed.append((record_name, name, len(array.data)))
                frames.append(array.data)
                arrays[name] = Array(array.dtype, array.shape, array.stype, b"")
        rest[record_name] = ArrayRecord(arrays)
    encoded = message_to_bytes(Message(content=rest, metadata=message.metadata))  # type: ignore[call-overload]
    return [b"\n".join([json.dumps(listed).encode(), encoded]), *frames]


def take_frames(first: bytes, stream: Iterator[bytes], limit: float = float("inf")) -> list[bytes]:
    """All the frames of the message that begins so. One past `limit` bytes is not read."""
    sizes = [int(size) for _, _, size in json.loads(first[: first.index(b"\n")])]
    if min(sizes, default=OWN_FRAME_BYTES) < OWN_FRAME_BYTES:
        raise ValueError("a frame is too small")
    if (total := len(first) + sum(sizes)) > limit:
        raise TooLargeError(f"Received message larger than max ({total} vs. {limit})")
    frames = [first]
    for size in sizes:
        frames.append(next(stream))
        if len(frames[-1]) != size:
            raise ValueError("a frame is not of the size that was announced")
    return frames


def from_frames(frames: list[bytes]) -> Message:
    listed, _, encoded = frames[0].partition(b"\n")
    message = message_from_bytes(encoded)
    for (record_name, name, _), frame in zip(json.loads(listed), frames[1:], strict=True):
        message.content.array_records[record_name][name].data = frame
    return message
