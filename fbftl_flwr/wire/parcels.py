"""A node's side of the pre-trained model that is sent once."""

import re
import threading
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message, RecordDict

from fbftl_flwr import cache
from fbftl_flwr.hashing import Arrays, digest_arrays
from fbftl_flwr.wire.protocol import PARCEL, PARCEL_LABEL, PARCEL_WANTED
from fbftl_flwr.wire.records import from_record


@dataclass(frozen=True, eq=False)
class Received:
    digest: str
    arrays: Arrays


class Shelf:
    """Keeps the latest parcel in memory, and every parcel in the cache."""

    def __init__(self) -> None:
        self._latest: Received | None = None
        self._lock = threading.Lock()

    def open(self, message: Message) -> Received | None:
        """The parcel that the message names, or None if it must be asked for."""
        digest = str(message.content.config_records[PARCEL_LABEL]["digest"])
        if not re.fullmatch(r"[0-9a-f]{64}", digest):  # It becomes a file name.
            raise ValueError("the backbone's digest is malformed")
        with self._lock:
            if self._latest is None or self._latest.digest != digest:
                if PARCEL in message.content:
                    arrays = from_record(message.content.array_records[PARCEL])
                    if digest_arrays(arrays) != digest:
                        raise ValueError("the backbone does not match its digest")
                    cache.save("received", digest, arrays)
                elif not (arrays := cache.load("received", digest) or {}):
                    return None
                self._latest = Received(digest, arrays)
            return self._latest


def ask_for_parcel(message: Message) -> Message:
    return Message(RecordDict({PARCEL_WANTED: ConfigRecord({"wanted": True})}), reply_to=message)
