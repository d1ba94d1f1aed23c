"""The versions and hardware that a result was measured with."""

import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from fbftl_flwr.runtime.cores import core_count


def environment() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("fbftl-flwr", "flwr", "torch", "numpy"):
        with suppress(PackageNotFoundError):  # A Flower bundle runs without being installed.
            found[package] = version(package)
    return found | {"processor": _processor(), "cores": str(core_count())}


def _processor() -> str:
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return named[1]
    return platform.machine()
