"""Timing commands and calls, and the shape of a benchmark's result."""

import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from fbftl_flwr.disk import cache

ROOT = Path(__file__).parents[1]
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_ADDRESS": "local",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}

SECONDS_A_CALL = 15

Row = dict[str, Any]


@dataclass
class Timed:
    seconds: float
    peak_mb: int
    lines: list[tuple[float, str]] = field(default_factory=list)  # Each with its time.

    def times_of(self, text: str) -> list[float]:
        return [moment for moment, line in self.lines if text in line]


def spread(values: Sequence[float]) -> dict[str, float]:
    summary = {"median": statistics.median(values), "low": min(values), "high": max(values)}
    return {name: float(f"{value:.4g}") for name, value in summary.items()} | {"n": len(values)}


def side_by_side(
    repeats: int, prepare: Callable[[], object] = lambda: None, **calls: Callable[[], object]
) -> dict[str, dict[str, float]]:
    """Taking turns, so that a change in the machine's load falls on all of them.

    `prepare` runs untimed before each call. A call that has had its time is not repeated.
    """
    seconds = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            if sum(seconds[name]) < SECONDS_A_CALL:
                prepare()
                started = time.perf_counter()
                call()
                seconds[name].append(time.perf_counter() - started)
    return {name: spread(values) for name, values in seconds.items()}


def options(settings: dict[str, Any]) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def _family_megabytes() -> float:
    """Resident memory of every process started from here, counting shared libraries once."""
    private = shared = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            memory = process.memory_info()
            private += memory.rss - getattr(memory, "shared", 0)
            shared = max(shared, getattr(memory, "shared", 0))
    return (private + shared) / 2**20


@contextmanager
def background(*command: object, cwd: Path | None = None, **environment: object) -> Iterator[None]:
    process = _start(command, cwd, environment, subprocess.DEVNULL)
    try:
        yield
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.wait()


def _start(command: Sequence[object], cwd: Path | None, environment: dict, output: int):
    merged = os.environ | QUIET | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=merged | {"PYTHONUNBUFFERED": "1"},
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
    )


def timed(
    *command: object, cwd: Path | None = None, status: int = 0, **environment: object
) -> Timed:
    peaks, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.25):
            peaks.append(_family_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    with _start(command, cwd, environment, subprocess.PIPE) as process:
        lines = [(time.perf_counter() - started, line) for line in process.stdout]
    seconds = time.perf_counter() - started
    done.set()
    if process.returncode != status:
        raise RuntimeError(f"{command} failed:\n{''.join(line for _, line in lines[-30:])}")
    return Timed(seconds, round(max(peaks)), lines)


def empty_cache(scratch: Path) -> Path:
    """A cache with nothing computed in it, which still shares the downloads."""
    (folder := scratch / "cache").mkdir()
    (folder / "downloads").symlink_to(cache.folder("downloads"))
    return folder


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def flwr_run(
    app: Path, scratch: Path, nodes: int, config: dict[str, Any], **environment: object
) -> Timed:
    """`flwr run` on a private SuperLink, whose own start is not timed."""
    home, address = scratch / f"flower-{time.monotonic_ns()}", free_address()
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Stops Ray's metadata probe.
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "b"\n[superlink.b]\naddress = "{address}"\ninsecure = true\n'
    )
    host, port = address.split(":")
    link = f"flower-superlink --insecure --simulation --port {port}".split()
    link.append("--disable-runtime-dependency-installation")
    with background(*link, cwd=home, HOME=home, FLWR_HOME=home, **environment):
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex((host, int(port))) == 0:
                    break
            time.sleep(0.1)
        run_config = " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())
        federation = f"num-supernodes={nodes} client-resources-num-cpus=1"
        command = [
            "flwr",
            "run",
            app,
            "--stream",
            "-c",
            run_config,
            "--federation-config",
            federation,
        ]
        return timed(*command, FLWR_HOME=home)
