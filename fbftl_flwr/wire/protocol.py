"""The names that the server's and the clients' messages share."""

from collections.abc import Mapping

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

ARRAYS = "arrays"
CONFIG = "config"
METRICS = "metrics"
COUNT = "num-examples"
ROUND = "server-round"

# The pre-trained model, sent once: a label on every message, and the contents on request.
BUNDLE_LABEL = "fbftl-bundle-label"
BUNDLE = "fbftl-bundle"
BUNDLE_WANTED = "fbftl-bundle-wanted"
EXTRA_PREFIX = "fbftl-extra/"

HELLO = "query.hello"
ADAPT = "query.adapt"
OUTLINE = "outline"
BEHAVE = "behave"
CLIENTS_PER_ATTACKER = "clients-per-attacker"
PATCH = "patch"
REPORT = "report"
PARTITION = "fbftl-partition"


def resend(
    message: Message, added: Mapping[str, ArrayRecord | ConfigRecord], node: int | None = None
) -> Message:
    """A new message with more records. Strategies share one content among their messages."""
    return Message(
        RecordDict({**message.content, **added}),
        message.metadata.dst_node_id if node is None else node,
        message.metadata.message_type,
        ttl=message.metadata.ttl,
        group_id=message.metadata.group_id,
    )
