"""The app on a SuperLink with SuperNodes."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support.flower import SuperLink, compose_commands
from support.processes import ROOT, free_port
from support.scenarios import SMALL, as_run_config, run
from support.tls import make_credentials

import fbftl_flwr
from fbftl_flwr import InputError, client_app
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.server_app.audit import Audit


def test_the_compose_commands_give_the_in_process_model(processes, tmp_path):
    # Each message starts a process, and with no attack there is no twin to send more of them.
    settings = {"rounds": 1, "attack.name": "none"}
    expected, port = run(settings), free_port()
    ports = {f"NODE_PORT_{number}": free_port() for number in range(3)}
    commands = compose_commands(
        "compose.superlink.yaml", BIND="127.0.0.1", SERVER="127.0.0.1", PORT=port, **ports
    )
    link = SuperLink(processes, commands.pop("server"), port)
    for service, command in commands.items():
        processes.start(
            *command, FLWR_HOME=tmp_path / service, FBFTL_CACHE=tmp_path / service / "cache"
        )
    log, status = link.run(ROOT, "-c", as_run_config(settings | {"out": str(tmp_path / "out")}))
    assert status == "finished:completed", log
    assert fbftl_flwr.load_result("out").model_digest == expected.model_digest
    assert len(list(tmp_path.glob("client-*/cache/received/*.safetensors"))) == 3


def test_with_tls_and_node_authentication_a_node_without_an_id_fails_the_run(processes, tmp_path):
    make_credentials(tmp_path)
    port, certificate = free_port(), tmp_path / "server.pem"
    command = ["flower-superlink", "--port", port, "--disable-runtime-dependency-installation"]
    command += ["--ssl-ca-certfile", certificate, "--ssl-certfile", certificate]
    command += ["--ssl-keyfile", tmp_path / "server.key", "--enable-supernode-auth"]
    link = SuperLink(processes, command, port, f'root-certificates = "{certificate}"')
    subprocess.run(["ssh-keygen", "-qt", "ecdsa", "-b", "384", "-N", "", "-f", "node"], check=True)
    link.flwr("supernode", "register", "node.pub")
    node = ["flower-supernode", "--superlink", f"127.0.0.1:{port}", "--port", free_port()]
    node += ["--root-certificates", certificate, "--auth-supernode-private-key", "node"]
    processes.start(*node, FLWR_HOME=tmp_path / "node-home")
    log, status = link.run(ROOT, "-c", as_run_config({}))
    assert status == "finished:failed"
    assert '--node-config "partition-id=0 num-partitions=3"' in log


def deploy(node_configs):
    grid = LocalGrid(client_app.app, len(node_configs))
    for context, node_config in zip(grid.contexts.values(), node_configs, strict=True):
        context.node_config, context.run_config = node_config, SMALL
    return Audit(fbftl_flwr.load_scenario(overrides=SMALL), Path("out")).run(grid, simulated=False)


@pytest.mark.parametrize(
    ("third", "problem"),
    [
        ({}, "no partition id"),
        ({"partition-id": 1}, "Two nodes claim"),
        ({"partition-id": 3}, "out of range"),
    ],
)
def test_a_wrong_partition_id_shows_the_node_config_to_use(third, problem):
    with pytest.raises(
        InputError, match=f'{problem}.*--node-config "partition-id=2 num-partitions=3"'
    ):
        deploy([{"partition-id": 0}, {"partition-id": 1}, third])


def test_the_example_node_configurations_work():
    from flwr.common.config import parse_config_args

    examples = [parse_config_args([str(path)]) for path in (ROOT / "clients/nodes").glob("*.toml")]
    result = deploy([*examples, {"partition-id": 2, "role": "attacker"}])
    assert [client.role for client in result.clients] == ["attacker", "honest", "attacker"]


def compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            probe = subprocess.run(
                [*command, "version", "--short"], capture_output=True, check=False
            )
            if probe.returncode == 0 and not probe.stdout.startswith(b"1."):
                return command
    return pytest.skip("Docker Compose 2 or later is not installed")


@pytest.mark.parametrize("name", ["compose.grpc.yaml", "compose.superlink.yaml"])
def test_compose_accepts_the_files_and_reads_the_same_commands(name):
    files = ["-f", ROOT / "docker" / name, "-f", ROOT / "docker/compose.cuda.yaml"]
    config = json.loads(subprocess.check_output([*compose(), *files, "config", "--format", "json"]))
    assert {s: about["command"] for s, about in config["services"].items()} == compose_commands(
        name
    )
