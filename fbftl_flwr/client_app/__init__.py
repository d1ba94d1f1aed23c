"""The Flower `ClientApp`."""

import json
import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Any, get_args

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fbftl_flwr.client_app.host import ClientHost
from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.scenario.keys import FIELDS
from fbftl_flwr.scenario.loading import from_run_config, load_scenario
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.result import Role
from fbftl_flwr.wire.flower_internals import CLIENT_APP_RAISED
from fbftl_flwr.wire.protocol import PARTITION

log = logging.getLogger(__name__)

MISCONFIGURED = 100

Handler = Callable[[ClientHost, Message], Message]


def build_client_app(find_host: Callable[[Message, Context], ClientHost]) -> ClientApp:
    def guarded(handler: Handler) -> Callable[[Message, Context], Message]:
        def handle(message: Message, context: Context) -> Message:
            host = None
            try:
                return handler(host := find_host(message, context), message)
            except Exception as error:  # The server records it, and the round goes on.
                return _error_reply(message, error, private=not (host and host.simulated))

        return handle

    client_app = ClientApp()
    client_app.train()(guarded(ClientHost.train))
    client_app.query("hello")(guarded(ClientHost.greet))
    client_app.query("adapt")(guarded(ClientHost.adapt))
    return client_app


def _error_reply(message: Message, error: Exception, *, private: bool) -> Message:
    log.debug("The client raised", exc_info=error)
    if not private:
        return Message(Error(CLIENT_APP_RAISED, brief(error)), reply_to=message)
    # Any error's text may name this client's files and classes, which the server must not learn.
    log.error("%s", error if isinstance(error, InputError) else brief(error))
    code, reason = CLIENT_APP_RAISED, f"it raised {type(error).__name__}"
    if isinstance(error, InputError):
        key = str(error).partition(":")[0]
        code = MISCONFIGURED
        reason = f"its {key if key in (*FIELDS, 'role') else 'configuration'} cannot be used"
    return Message(Error(code, f"{reason}; its own log says why"), reply_to=message)


@lru_cache(maxsize=1)
def simulated_host(run_id: int, scenario: str) -> ClientHost:
    """One for each Ray worker, which outlives its messages."""
    return ClientHost(Scenario.model_validate_json(scenario), simulated=True)


@lru_cache(maxsize=1)
def _scenario_of(run_id: int, run_config: str) -> str:
    return from_run_config(json.loads(run_config), check_paths=False).model_dump_json()


def _host_of_run(message: Message, context: Context) -> ClientHost:
    scenario = _scenario_of(context.run_id, json.dumps(context.run_config))
    if PARTITION in message.content:
        return simulated_host(context.run_id, scenario)
    node: dict[str, Any] = context.node_config
    if node.get("role") not in (None, *get_args(Role)):
        raise InputError('role: it must be "honest" or "attacker"')
    own = {"data.source": node["data"]} if "data" in node else {}
    partition = str(node.get("partition-id"))
    return ClientHost(
        load_scenario(Scenario.model_validate_json(scenario), own, check_paths=False),
        partition=int(partition) if partition.removeprefix("-").isdecimal() else None,
        role=node.get("role"),
    )


app = build_client_app(_host_of_run)
