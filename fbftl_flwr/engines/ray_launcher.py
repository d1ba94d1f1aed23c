"""Starting Ray so that it contacts nothing and leaves nothing behind."""

import tempfile
from contextlib import closing
from pathlib import Path

from fbftl_flwr.disk import cache
from fbftl_flwr.engines.children import Child, Job
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.result import Result
from fbftl_flwr.store.run_folder import OnRound, RunFolder

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


def run_on_ray(
    scenario: Scenario, out: Path, *, resume: bool = False, on_round: OnRound | None = None
) -> Result:
    folder = RunFolder(out, on_round)
    job = {"scenario": scenario.model_dump(mode="json"), "out": str(folder.path)}
    in_ray_process("fbftl_flwr.engines.ray_simulation", job | {"resume": resume}, folder)
    return folder.read_result()


def in_ray_process(module: str, job: Job, folder: RunFolder) -> None:
    """Have `module` do the job, with a "scratch" folder added to it. It writes to `folder`."""
    environment = QUIET | {
        # Despite its name it applies on Linux too, where it puts Ray on the loopback address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "FBFTL_CACHE": str(cache.root()),
    }
    # Ray puts sockets under this folder, and their paths may have only about 100 characters.
    short = None if len(tempfile.gettempdir()) < 24 else "/tmp"
    with (
        tempfile.TemporaryDirectory(
            prefix="fbftl", dir=short, ignore_cleanup_errors=True
        ) as scratch,
        closing(Child(module, environment)) as child,
    ):
        child.do(job | {"scratch": scratch}, on_news=folder.follower())
