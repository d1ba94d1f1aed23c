"""Real processes for tests, ended by id."""

import os
import socket
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process(subprocess.Popen):
    log: Path

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def finish(self, status=0, seconds=400):
        assert self.wait(seconds) == status, self.output
        return self.output

    def says(self, text):
        wait_until(lambda: text in self.output or self.poll() is not None)
        assert text in self.output, self.output


class Processes:
    """Marks what it starts through the environment, so that detached descendants are found too."""

    def __init__(self, folder):
        self.folder, self.mark, self.started = folder, uuid.uuid4().hex, []

    def start(self, *command, cwd=None, **environment):
        log = self.folder / f"process-{len(self.started)}.log"
        environment = {**os.environ, "TEST_MARK": self.mark, "SPT_NOENV": "1", **environment}
        with log.open("w") as stream:
            process = Process(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=subprocess.STDOUT,
                cwd=cwd or self.folder,
                env={name: str(value) for name, value in environment.items() if value is not None},
            )
        process.log = log
        self.started.append(process)
        return process

    def living(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def end_all(self):
        while living := self.living():
            for process in living:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)
        for process in self.started:
            process.wait()
