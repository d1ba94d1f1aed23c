"""A node's side of the pre-trained model that is sent once."""

import re
import threading
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message, RecordDict

from fbftl_flwr.disk import cache
from fbftl_flwr.disk.hashing import Arrays, digest_arrays
from fbftl_flwr.wire.protocol import BUNDLE, BUNDLE_LABEL, BUNDLE_WANTED
from fbftl_flwr.wire.records import from_record


@dataclass(frozen=True, eq=False)
class ReceivedBundle:
    digest: str
    arrays: Arrays


class BundleCache:
    """Keeps the latest bundle in memory, and every bundle in the cache."""

    def __init__(self) -> None:
        self._latest: ReceivedBundle | None = None
        self._lock = threading.Lock()

    def open(self, message: Message) -> ReceivedBundle | None:
        """The bundle that the message names, or None if it must be asked for."""
        digest = str(message.content.config_records[BUNDLE_LABEL]["digest"])
        if not re.fullmatch(r"[0-9a-f]{64}", digest):  # It becomes a file name.
            raise ValueError("the backbone's digest is malformed")
        with self._lock:
            if self._latest is None or self._latest.digest != digest:
                if BUNDLE in message.content:
                    arrays = from_record(message.content.array_records[BUNDLE])
                    if digest_arrays(arrays) != digest:
                        raise ValueError("the backbone does not match its digest")
                    cache.save("received", digest, arrays)
                elif not (arrays := cache.load("received", digest) or {}):
                    return None
                self._latest = ReceivedBundle(digest, arrays)
            return self._latest


def ask_for_bundle(message: Message) -> Message:
    return Message(RecordDict({BUNDLE_WANTED: ConfigRecord({"wanted": True})}), reply_to=message)
