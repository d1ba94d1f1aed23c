"""`fbftl server` and `fbftl client` as real processes."""

import json
import queue
import shutil
import socket
import threading
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from support.flower import compose_commands
from support.images import pictures, write_folder
from support.processes import free_port, wait_until
from support.scenarios import as_options, own, run
from support.tls import make_credentials

import fbftl_flwr
from fbftl_flwr import InputError
from fbftl_flwr.engines.credentials import user_token
from fbftl_flwr.engines.grpc_client import Connection
from fbftl_flwr.engines.grpc_frames import (
    METHOD,
    OWN_FRAME_BYTES,
    SERVICE,
    from_frames,
    take_frames,
    to_frames,
)
from fbftl_flwr.engines.grpc_handshake import ClientHandshake
from fbftl_flwr.engines.grpc_link import Endpoint, endpoint
from fbftl_flwr.engines.grpc_server import GrpcGrid
from fbftl_flwr.wire.flower_internals import message_from_bytes, message_to_bytes, name_this_process
from fbftl_flwr.wire.records import from_record, to_record

JOIN = f"/{SERVICE}/{METHOD}"


class Deployment:
    def __init__(self, processes, settings):
        self.processes, self.address = processes, f"127.0.0.1:{free_port()}"
        self.common = ["--address", self.address, *as_options(settings)]

    def server(self, *options):
        return self.processes.start("fbftl", "server", "--out", "out", *self.common, *options)

    def client(self, partition, *options, **environment):
        command = ["fbftl", "client", "--partition", partition, *self.common, *options]
        cache = self.processes.folder / f"cache-{partition}"
        return self.processes.start(*command, FBFTL_CACHE=cache, **environment)


def test_the_compose_commands_give_the_in_process_model(processes, tmp_path):
    expected = fbftl_flwr.run(
        overrides={"clients.count": 3, "rounds": 2, "device": "cpu"}, out="local"
    )
    variables = {"BIND": "127.0.0.1", "SERVER": "127.0.0.1", "PORT": free_port()}
    Path("out").mkdir()  # As the empty volume is.
    commands = compose_commands("compose.grpc.yaml", OUT="out", ROUNDS=2, **variables)
    started = [
        processes.start(*command, FBFTL_CACHE=tmp_path / service, CUDA_VISIBLE_DEVICES="")
        for service, command in reversed(commands.items())
    ]
    for process in started:
        process.finish()
    result = fbftl_flwr.load_result("out")
    assert (result.model_digest, result.attack_success) == (
        expected.model_digest,
        expected.attack_success,
    )
    assert not processes.living()


def test_killed_frozen_raising_and_nan_clients_end_in_a_finished_run_that_names_them(processes):
    settings = {"clients.count": 5, "clients.attackers": 0, "attack.name": "none", "rounds": 3}
    settings |= {"defense.filter": own("Faulty"), "clients.min_replies": 1, "clients.timeout": 20}
    deployment = Deployment(processes, settings)
    server = deployment.server()
    for partition, fault in enumerate(["", "SIGKILL", "SIGSTOP", "nan", "raise"]):
        deployment.client(partition, FAULT=fault)
    output = server.finish()
    result = fbftl_flwr.load_result("out")
    first = {fault.client: fault.reason for fault in result.faults if fault.round == 1}
    assert "connection was lost" in first.pop(1)
    assert first == {
        2: "no reply by the deadline",
        3: "non-finite values",
        4: "it raised RuntimeError; its own log says why",
    }
    assert sum("deadline" in fault.reason for fault in result.faults) == 1
    assert result.accuracy > 0.9
    assert "Fault: client 3, round 1 and 2 more: non-finite values" in output


def test_a_killed_server_resumes_to_the_same_model_and_its_clients_come_back(processes):
    settings = {"rounds": 25, "defense.aggregator": "foolsgold", "attack.name": "square"}
    settings |= {"attack.update": "tailored", "attack.stop": 6}
    expected, deployment = run(settings), Deployment(processes, settings)
    clients, server = [deployment.client(n) for n in range(3)], deployment.server()
    server.says("Round 2/")
    server.kill()
    assert not Path("out/result.json").exists()
    assert "Resuming after round" in deployment.server("--resume").finish()
    assert fbftl_flwr.load_result("out").model_digest == expected.model_digest
    assert all("has finished" in client.finish() for client in clients)


def test_tls_credentials_own_data_and_own_roles(processes, tmp_path):
    make_credentials(tmp_path)
    Path("wrong").write_text("x" * 32)
    write_folder(tmp_path / "shared", *pictures(20))
    write_folder(tmp_path / "private", *pictures(7, side=40, seed=1))
    shutil.rmtree(tmp_path / "private" / "green")
    settings = {"clients.count": 2, "data.source": "shared", "defense.filter": "confidence"}
    deployment = Deployment(processes, settings | {"attack.owns": "data"})
    server = deployment.server(
        "--cert", "server.pem", "--key", "server.key", "--token-file", "token"
    )
    tls = ["--ca", "server.pem", "--token-file", "token"]
    honest = deployment.client(0, *tls, "--role", "honest")
    stranger = deployment.client(1, "--ca", "server.pem", "--token-file", "wrong")
    assert "token is missing or wrong" in stranger.finish(1)
    assert not (tmp_path / "cache-1" / "received").exists()
    server.says("Client 0 joined")
    twin, reseeded = deployment.client(0, *tls), deployment.client(1, *tls, "--set", "seed=5")
    assert "Two nodes claim partition 0" in twin.finish(1)
    assert "has seed=5, but the server has seed=0" in reseeded.finish(1)
    deployment.client(1, *tls, "--data", "private", "--role", "attacker").finish()
    honest.finish()
    server.finish()
    result = fbftl_flwr.load_result("out")
    assert [(c.role, c.own_data) for c in result.clients] == [("honest", False), ("attacker", True)]
    counts = result.filter.attacked_clients.confusion
    assert (
        counts.poisoned_dropped + counts.poisoned_kept,
        counts.clean_kept + counts.clean_dropped,
    ) == (4, 10)
    assert all(b"private" not in path.read_bytes() for path in Path("out").iterdir())


def test_an_oversized_reply_is_refused_without_being_held(processes):
    deployment = Deployment(processes, {"clients.connect_timeout": 15})
    server, handshake = deployment.server(), ClientHandshake(user_token())
    server.says("Waiting for 3 clients")
    watched, huge, outbox = psutil.Process(server.pid), bytes(400 * 2**20), queue.SimpleQueue()
    sizes, done = [watched.memory_info().rss], threading.Event()

    def watch():
        while not done.wait(0.002):
            sizes.append(watched.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    with grpc.insecure_channel(deployment.address) as channel:
        with pytest.raises(grpc.RpcError) as refusal:
            next(channel.stream_stream(JOIN)(iter(()), metadata=handshake.headers()))
        handshake.take_challenge(refusal.value)
        stream = channel.stream_stream(JOIN)(iter(outbox.get, None), metadata=handshake.headers())
        take_frames(next(stream), stream)
        outbox.put(huge)
        with pytest.raises(grpc.RpcError, match="larger than max"):
            next(stream)
        outbox.put(None)
    done.set()
    assert max(sizes) - sizes[0] < 100 * 2**20
    assert "no client holds partition 0, 1, 2" in server.finish(1)


def test_frames_carry_what_flowers_own_encoding_does_without_copying_large_arrays():
    name_this_process()
    sizes = {"first\n": OWN_FRAME_BYTES, "small": 3, "last": 2 * OWN_FRAME_BYTES}
    arrays = to_record({name: np.arange(size, dtype=np.int32) for name, size in sizes.items()})
    message = Message(
        RecordDict({"config": ConfigRecord({"a": b"\n"}), "arrays": arrays}), 7, "train"
    )
    first, *rest = frames = to_frames(message)
    assert [id(frame) for frame in rest] == [id(arrays[name].data) for name in ("first\n", "last")]
    assert take_frames(first, iter(rest)) == frames
    ours, flowers = from_frames(frames), message_from_bytes(message_to_bytes(message))
    assert (ours.content, ours.metadata) == (flowers.content, flowers.metadata)
    assert list(ours.content["arrays"]) == list(sizes)


@pytest.mark.parametrize(
    ("frames", "refusal"),
    [
        ([json.dumps([["a", "b", OWN_FRAME_BYTES]] * 5).encode() + b"\n"], "larger than max"),
        ([b'[["a", "b", 9000000], ["a", "c", -9000000]]\n'], "unreadable"),
        ([b'[["a", "b", 300000]]\n', bytes(600000)], "unreadable"),
        ([b"no list"], "unreadable"),
    ],
)
def test_a_reply_cannot_pass_the_limit_in_many_frames(frames, refusal):
    address, outbox = f"127.0.0.1:{free_port()}", queue.SimpleQueue()
    grid = GrpcGrid(Endpoint(address), 1, 0)
    with grpc.insecure_channel(address) as channel:
        stream = channel.stream_stream(JOIN)(iter(outbox.get, None))
        (node,) = wait_until(grid.get_node_ids)
        grid.push_messages([Message(RecordDict(), node, "train")])
        next(stream)
        for frame in (*frames, None):
            outbox.put(frame)
        with pytest.raises(grpc.RpcError, match=refusal):
            next(stream)
    grid.close(None)


class Cable:
    """A loopback relay that can be cut."""

    def __init__(self, port):
        self.listener, self.ends = socket.create_server(("127.0.0.1", 0)), []
        threading.Thread(target=self.accept, args=(port,), daemon=True).start()

    def accept(self, port):
        with suppress(OSError):
            while True:
                pair = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self.ends += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self.pump, args=ends, daemon=True).start()

    def pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**20):
                sink.sendall(data)

    def cut(self):
        while self.ends:
            self.ends.pop().shutdown(socket.SHUT_RDWR)


def test_a_large_model_gets_through_a_connection_that_drops_mid_round():
    from fbftl_flwr.models.build import build_model
    from fbftl_flwr.models.spec import ModelSpec
    from fbftl_flwr.models.transfer import to_arrays

    arrays, port, calls = (
        to_arrays(build_model(ModelSpec("vgg16"), (3, 32, 32), 10)),
        free_port(),
        [],
    )
    size = sum(array.nbytes for array in arrays.values())
    grid, cable = GrpcGrid(Endpoint(f"127.0.0.1:{port}"), 1, size), Cable(port)

    def echo(message):
        calls.append(cable.cut())
        return Message(message.content, reply_to=message)

    connection = Connection(Endpoint(f"127.0.0.1:{cable.listener.getsockname()[1]}"), echo)
    client = threading.Thread(target=connection.keep_up, args=(60,), daemon=True)
    client.start()
    (node,) = wait_until(grid.get_node_ids)
    content = RecordDict({"arrays": to_record(arrays), "config": ConfigRecord()})
    (reply,) = grid.send_and_receive([Message(content, node, "train")], timeout=60)
    grid.close("")
    client.join(30)
    cable.listener.close()
    assert size > 50 * 2**20
    assert all(
        (arrays[name] == got).all() for name, got in from_record(reply.content["arrays"]).items()
    )
    assert (len(calls), client.is_alive()) == (1, False)


@pytest.mark.parametrize(
    ("address", "options", "message"),
    [
        ("0.0.0.0:9092", {}, "needs TLS .* or --insecure"),
        ("[::]:9092", {}, "needs TLS"),
        ("9092", {}, "expected HOST:PORT"),
        ("localhost:99999", {}, "expected HOST:PORT"),
        ("localhost:9092", {"certificate": Path("c"), "key": Path("k")}, "--token-file"),
        ("localhost:9092", {"token": Path("absent")}, "cannot read absent"),
    ],
)
def test_unsafe_or_malformed_endpoints_are_refused(address, options, message):
    with pytest.raises(InputError, match=message):
        endpoint(address, serving=True, **options)


def test_a_taken_port_is_refused():
    listening = Endpoint(f"127.0.0.1:{free_port()}")
    first = GrpcGrid(listening, 1, 0)
    with pytest.raises(InputError, match="is the port taken"):
        GrpcGrid(listening, 1, 0)
    first.close(None)
