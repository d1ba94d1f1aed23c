"""`fbftl server`, `fbftl client` and `fbftl token`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from fbftl_flwr.cli.options import (
    Address,
    Assignments,
    Insecure,
    Out,
    Resume,
    ScenarioFile,
    TokenFile,
)
from fbftl_flwr.engines.credentials import read_token, user_token
from fbftl_flwr.engines.grpc_link import DEFAULT_ADDRESS, endpoint
from fbftl_flwr.runtime.errors import InputError


class Role(StrEnum):
    honest = "honest"
    attacker = "attacker"


def server(
    scenario: ScenarioFile = None,
    assignments: Assignments = None,
    address: Address = DEFAULT_ADDRESS,
    out: Out = None,
    resume: Resume = False,
    cert: Annotated[Path | None, Option(help="The server's TLS certificate (PEM).")] = None,
    key: Annotated[Path | None, Option(help="Its private key (PEM).")] = None,
    token_file: TokenFile = None,
    insecure: Insecure = False,
) -> None:
    """Serve a scenario to `fbftl client` processes over gRPC."""
    from fbftl_flwr.api import prepare
    from fbftl_flwr.report.summary import summarise
    from fbftl_flwr.scenario.loading import parse_overrides

    listening = endpoint(
        address, serving=True, certificate=cert, key=key, token=token_file, insecure=insecure
    )
    loaded, folder = prepare(scenario, parse_overrides(assignments or []), out, resume=resume)
    from fbftl_flwr.engines.grpc_server import serve

    serve(loaded, folder.path, listening, resume=resume)
    print(f"\n{summarise(folder.path)}")


def client(
    partition: Annotated[int, Option(min=0, help="This client's number, from 0.")],
    scenario: ScenarioFile = None,
    assignments: Assignments = None,
    address: Address = DEFAULT_ADDRESS,
    data: Annotated[Path | None, Option(help="Its own data; short for --set data.source=.")] = None,
    role: Annotated[
        Role | None, Option(help="Default: attacker if --partition is below clients.attackers.")
    ] = None,
    ca: Annotated[Path | None, Option(help="The certificate to trust (PEM); turns TLS on.")] = None,
    token_file: TokenFile = None,
    insecure: Insecure = False,
) -> None:
    """Join an `fbftl server`, and stay until its run ends."""
    from fbftl_flwr.scenario.loading import load_scenario, parse_overrides
    from fbftl_flwr.scenario.rules import missing_source

    remote = endpoint(address, serving=False, certificate=ca, token=token_file, insecure=insecure)
    overrides = parse_overrides(assignments or []) | ({"data.source": data} if data else {})
    loaded = load_scenario(scenario, overrides, check_paths=False)
    # The weights come from the server, and a client with its own data reads no data.public.
    if problem := missing_source("data.source", loaded.data.source):
        raise InputError(problem)
    from fbftl_flwr.engines.grpc_client import run_client

    run_client(loaded, remote, partition, role.value if role else None)


def token(
    partition: Annotated[int, Option(min=0, help="The one partition that it admits.")],
    token_file: Annotated[
        Path | None, Option(help="The server's token. Default: your own, as on loopback.")
    ] = None,
) -> None:
    """Print a token for one client's --token-file."""
    shared = read_token(token_file, shared=True) if token_file else user_token()
    print(shared.for_partition(partition).to_text())
