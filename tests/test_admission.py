"""Tokens, and who gets a partition, over real gRPC streams in one process."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from flwr.app import ConfigRecord, Error, Message, RecordDict
from support.processes import free_port, wait_until
from typer.testing import CliRunner

from fbftl_flwr import InputError, RunError
from fbftl_flwr.assembly.agreement import Greeting, shared_settings
from fbftl_flwr.cli.main import app
from fbftl_flwr.engines import grpc_server
from fbftl_flwr.engines.credentials import Token, read_token, user_token
from fbftl_flwr.engines.grpc_client import Connection
from fbftl_flwr.engines.grpc_link import Endpoint, endpoint
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.server_app.admission import DeployedRoster

SHARED = Token(b"s" * 32)


@pytest.fixture(autouse=True)
def token_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/fbftl-flwr/token"


def greet(plan, message, partition):
    settings = shared_settings(plan.scenario, own_data=True)
    greeting = Greeting(partition=partition, own_data=True, settings=settings)
    report = ConfigRecord({"greeting": greeting.model_dump_json()})
    return Message(RecordDict({"report": report}), reply_to=message)


class Server:
    def __init__(self, plan, token, pool):
        self.plan, self.pool, self.address = plan, pool, f"127.0.0.1:{free_port()}"
        self.grid = grpc_server.GrpcGrid(Endpoint(self.address, token=token), 2, 0)
        self.roster = DeployedRoster(self.grid, plan.scenario, plan.data)

    def join(self, partition, token, **options):
        client = SimpleNamespace(heard=[], crashed=False)

        def handle(message):
            if client.crashed:
                raise SystemExit
            client.heard.append(message)
            return greet(self.plan, message, partition)

        connection = Connection(Endpoint(self.address, token=token, **options), handle)
        client.ended = self.pool.submit(connection.keep_up, 1)
        return client

    def seat(self, partition):
        return wait_until(lambda: self.roster.nodes_by_partition().get(partition), 30)

    def refusal(self, client):
        wait_until(lambda: (self.roster.nodes_by_partition(), client.ended.done())[1], 30)
        assert isinstance(client.ended.exception(), RunError)
        return str(client.ended.exception())


@pytest.fixture
def serve(plan):
    servers = []
    with ThreadPoolExecutor(4) as pool:
        yield lambda token: servers.append(Server(plan, token, pool)) or servers[-1]
        for server in servers:
            server.grid.close("")


def test_processes_that_start_together_share_one_private_token(token_file):
    with ThreadPoolExecutor(8) as pool:
        ends = pool.map(lambda n: endpoint("localhost:9092", serving=n == 0), range(8))
    assert {end.token for end in ends} == {Token(token_file.read_bytes())}
    assert [os.stat(p).st_mode & 0o777 for p in (token_file, token_file.parent)] == [0o600, 0o700]


def test_a_token_that_others_can_read_is_refused(token_file):
    user_token()
    token_file.chmod(0o644)
    with pytest.raises(InputError, match="Other users can use the token"):
        user_token()


def test_containers_without_tls_need_no_token(token_file):
    for address, serving in (("0.0.0.0:9092", True), ("server:9092", False)):
        assert endpoint(address, serving=serving, insecure=True).token is None
    assert not token_file.exists()


def test_the_token_command_prints_a_token_that_no_server_can_use():
    Path("third").write_text(CliRunner().invoke(app, ["token", "--partition", "3"]).output)
    assert read_token(Path("third"), shared=False) == user_token().for_partition(3)
    with pytest.raises(InputError, match="admits one partition"):
        endpoint("localhost:9092", serving=True, token=Path("third"))


@pytest.mark.parametrize(
    "token", [None, Token(b"x" * 32), Token(SHARED.for_partition(1).secret, partition=0)]
)
def test_a_client_without_the_token_is_sent_nothing(token, serve):
    server = serve(SHARED)
    stranger = server.join(0, token)
    assert "token is missing or wrong" in server.refusal(stranger)
    assert (stranger.heard, server.grid.get_node_ids()) == ([], [])


def test_a_client_answers_a_server_without_the_token_only_if_it_is_told_to(serve):
    server = serve(None)
    careful = server.join(0, SHARED)
    assert "does not hold this client's token" in server.refusal(careful)
    assert not careful.heard
    server.join(0, SHARED, insecure=True)
    assert server.seat(0)


def test_a_partitions_token_admits_that_partition_only_and_the_shared_one_any(serve):
    server = serve(SHARED)
    wrong = server.join(0, SHARED.for_partition(1))
    assert "claims partition 0 with the token for 1" in server.refusal(wrong)
    server.join(1, SHARED.for_partition(1))
    server.join(0, SHARED)
    assert server.seat(0) != server.seat(1)


def test_a_restarted_client_takes_its_partition_back_and_a_second_one_is_refused(
    serve, monkeypatch
):
    monkeypatch.setattr(grpc_server, "GRACE_SECONDS", 3600)
    server = serve(SHARED)
    first = server.join(0, SHARED)
    node = server.seat(0)
    assert "Two nodes claim partition 0" in server.refusal(server.join(0, SHARED))
    assert server.seat(0) == node
    first.crashed = True
    server.grid.push_messages([Message(RecordDict(), node, "train")])
    wait_until(lambda: server.grid._link_of(node).dropped_at, 30)
    second = server.join(0, SHARED)
    wait_until(lambda: server.seat(0) != node, 30)
    assert not second.ended.done()


def test_a_crashed_node_that_is_still_listed_does_not_keep_its_partition(plan):
    def answer(message, context):
        if context.node_id in crashed:
            return Message(Error(0, "unavailable"), reply_to=message)
        return greet(plan, message, 0)

    crashed, grid = set(), LocalGrid(answer, 2)
    restarted = grid.contexts.pop(1)
    roster = DeployedRoster(grid, plan.scenario, plan.data)
    assert roster.nodes_by_partition() == {0: 0}
    crashed.add(0)
    grid.contexts[1] = restarted
    assert roster.nodes_by_partition() == {0: 0}
    del grid.contexts[0]
    assert roster.nodes_by_partition() == {0: 1}
