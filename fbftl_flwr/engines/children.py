"""Child processes that take jobs as JSON lines, and that end with their parent."""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psutil

from fbftl_flwr.runtime.errors import FbftlError, InputError, RunError, brief

log = logging.getLogger(__name__)

Job = dict[str, Any]

QUIET_SECONDS = 20.0


class Child:
    """`module` must call `serve_parent`. Its log lines are logged again here."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": paths, **(environment or {})},
            text=True,
            start_new_session=True,  # Ctrl-C reaches only the parent, which then ends everything.
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def do(self, job: Job, label: str = "", on_news: Callable[[], None] = lambda: None) -> None:
        """Run a job to its end, raising what it raised.

        A job with a label is one of many: its lines carry the label, and are thinned out.
        `on_news` is called whenever the child says anything.
        """
        quiet_until = time.monotonic() + QUIET_SECONDS
        assert self._process.stdin is not None and self._process.stdout is not None
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            kind, level, text = json.loads(line)
            on_news()
            if kind == "done":
                return
            if kind != "log":
                raise (InputError if kind == "input" else RunError)(text)
            if not label:
                log.log(level, "%s", text)
            elif level > logging.INFO or time.monotonic() > quiet_until:
                log.log(level, "[%s] %s", label, text)
                quiet_until = time.monotonic() + QUIET_SECONDS
        raise RunError(f"The worker process died with status {self._process.wait()}")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        kill_session(self._process.pid)
        with suppress(OSError), self._process:  # Leaving the block closes the pipes.
            pass


def kill_session(leader: int) -> None:
    """Ray's workers leave their process group and may be orphaned, but they keep the session."""
    for _ in range(50 if hasattr(os, "getsid") else 0):
        members = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                ours = os.getsid(process.pid) == leader and process.pid != os.getpid()
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    members.append(process)
        if not members:
            return
        psutil.wait_procs(members, timeout=0.1)


def serve_parent(work: Callable[[Job], object]) -> None:
    """Do each job that the parent sends. When the parent goes, even by SIGKILL, so does this."""
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Others' prints must not reach the channel.
    lock, jobs = threading.Lock(), queue.SimpleQueue[Job]()

    def send(kind: str, level: int = 0, text: str = "") -> None:
        with lock, suppress(BrokenPipeError):
            print(json.dumps([kind, level, text]), file=channel, flush=True)

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send("log", record.levelno, record.getMessage())

    def listen() -> None:
        for line in sys.stdin:
            jobs.put(json.loads(line))
        kill_session(os.getpid())
        os._exit(1)

    package_log = logging.getLogger("fbftl_flwr")
    package_log.handlers, package_log.propagate = [Forward()], False
    package_log.setLevel(logging.INFO)
    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            work(jobs.get())
        except Exception as error:
            text = str(error) if isinstance(error, FbftlError) else brief(error)
            send("input" if isinstance(error, InputError) else "failed", text=text)
        else:
            send("done")
