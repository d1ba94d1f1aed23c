"""All that we use of Flower beyond its public interface.

Each part is looked up when it is first needed. A later Flower that has moved one then stops only
the feature that needs it, with a message that says what to install.
"""

import importlib
from functools import cache
from typing import Any

import flwr
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fbftl_flwr.runtime.errors import RunError

NEWEST_TESTED = "1.42"

# The code that Flower gives to an exception in a ClientApp.
CLIENT_APP_RAISED = 2


@cache
def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise _moved(f"{module}.{name}") from error


def _moved(part: str) -> RunError:
    return RunError(
        f"Flower {flwr.__version__} has changed {part}, which fbftl-flwr needs here. Upgrade "
        f"fbftl-flwr, or run: pip install 'flwr[simulation]=={NEWEST_TESTED}.*'"
    )


def name_this_process() -> None:
    """Recent versions build no `Message` until their own runtime has said who sends it."""
    identity = getattr(importlib.import_module(Message.__module__), "TaskIdentity", None)
    try:
        if identity is not None and identity._run_id is None:
            identity.run_id = identity.node_id = identity.task_id = 1
        Message(RecordDict(), 1, "query")
    except (AttributeError, RuntimeError) as error:
        raise _moved("how a message is made outside its runtime") from error


def empty_run() -> Any:
    """What a `Grid` gives as its run. The class has moved, but is always known where `Grid` is."""
    return _find(Grid.__module__, "Run").create_empty(1)


def set_message_id(message: Message, message_id: str) -> None:
    vars(message.metadata)["_message_id"] = message_id
    if message.metadata.message_id != message_id:
        raise _moved("where a message keeps its id")


def message_to_bytes(message: Message) -> bytes:
    encoded: bytes = _find("flwr.common.serde", "message_to_proto")(message).SerializeToString()
    return encoded


def message_from_bytes(encoded: bytes) -> Message:
    proto = _find("flwr.proto.message_pb2", "Message").FromString(encoded)
    message: Message = _find("flwr.common.serde", "message_from_proto")(proto)
    return message


def is_simulation(grid: object) -> bool:
    """Under another name a simulation would count as a deployment, which trusts its nodes less."""
    return type(grid).__name__ in ("InMemoryGrid", "LocalGrid")  # Flower's, and ours.


def is_default_metrics_function(function: object) -> bool:
    return function is _find("flwr.serverapp.strategy.strategy_utils", "aggregate_metricrecords")
