"""The client's side of `FrozenBackbone`, for ordinary Flower clients."""

from collections.abc import Callable
from typing import cast

from flwr.app import Array, ArrayRecord, Context, Message, RecordDict

from fbftl_flwr.wire.bundles import BundleCache, ask_for_bundle
from fbftl_flwr.wire.protocol import BUNDLE, BUNDLE_LABEL, EXTRA_PREFIX

_bundles = BundleCache()


def backbone_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Give the client the whole model, and take the frozen arrays out of its reply."""
    if BUNDLE_LABEL not in message.content:
        return call_next(message, context)
    if (bundle := _bundles.open(message)) is None:
        return ask_for_bundle(message)
    frozen = tuple(cast("list[str]", message.content.config_records[BUNDLE_LABEL]["frozen"]))
    names = [name for name in bundle.arrays if not name.startswith(EXTRA_PREFIX)]
    content = RecordDict(
        {
            key: record
            for key, record in message.content.items()
            if key not in (BUNDLE, BUNDLE_LABEL)
        }
    )
    for key, head in list(content.array_records.items()):
        if set(head) == {name for name in names if not name.startswith(frozen)}:
            whole = {n: head[n] if n in head else Array(bundle.arrays[n]) for n in names}
            content[key] = ArrayRecord(whole)
    reply = call_next(Message(content=content, metadata=message.metadata), context)  # type: ignore[call-overload]
    if reply.has_content():
        for key, record in list(reply.content.array_records.items()):
            trained = {name: array for name, array in record.items() if not name.startswith(frozen)}
            reply.content[key] = ArrayRecord(trained)
    return reply
