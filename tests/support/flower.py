"""Private SuperLinks, and the commands in the Compose files."""

import json
import re
import shlex
from pathlib import Path

import yaml

from support.processes import ROOT, free_port, is_listening, wait_until


def quiet_home(folder):
    """Ray probes cloud metadata addresses unless its home folder has this file."""
    folder.mkdir(exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return folder


def compose_commands(name, **variables):
    def value(match):
        return str(variables.get(match[1], match[2]))

    services = yaml.safe_load((ROOT / "docker" / name).read_text())["services"]
    return {
        service: shlex.split(re.sub(r"\$\{(\w+):-([^}]*)\}", value, about["command"]))
        for service, about in services.items()
    }


class SuperLink:
    def __init__(self, processes, command=None, port=None, connection="insecure = true"):
        self.processes, self.port = processes, port or free_port()
        self.home = quiet_home(processes.folder / "home")
        self.environment = {"FLWR_HOME": self.home, "HOME": self.home}
        (self.home / "config.toml").write_text(
            f'[superlink]\ndefault = "ours"\n'
            f'[superlink.ours]\naddress = "127.0.0.1:{self.port}"\n{connection}\n'
        )
        simulation = (
            "flower-superlink --insecure --simulation --disable-runtime-dependency-installation"
        )
        command = command or [*simulation.split(), "--port", self.port]
        self.process = processes.start(*command, cwd=self.home, **self.environment)
        wait_until(lambda: is_listening(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.output

    def flwr(self, *arguments):
        return self.processes.start("flwr", *arguments, **self.environment).finish()

    def run(self, app: Path, *arguments):
        """The run's log and its status, which `flwr run`'s exit status does not give."""
        log = self.flwr("run", app, "--stream", *arguments)
        run_id = re.search(r"started run (\d+)", log)
        assert run_id, log
        (listed,) = json.loads(self.flwr("ls", "--run-id", run_id[1], "--format", "json"))["runs"]
        return log, listed["status"]
