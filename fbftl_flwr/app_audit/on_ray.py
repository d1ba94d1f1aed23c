"""An app's nodes on Ray. Run as a child of `ray_launcher`, which prepares its environment."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
import torch
from flwr.app import Message

from fbftl_flwr.app_audit.app_audit import AppAudit
from fbftl_flwr.app_audit.nodes import Answer, Nodes, Orders, mapped
from fbftl_flwr.app_audit.poisoning import Attacker
from fbftl_flwr.app_audit.project import Project
from fbftl_flwr.app_audit.workspace import Workspace
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.engines.children import serve_parent
from fbftl_flwr.engines.futures_grid import name_this_process
from fbftl_flwr.engines.ray_launcher import move_home
from fbftl_flwr.engines.ray_simulation import WORKERS_A_GPU
from fbftl_flwr.methods.stages import ATTACK
from fbftl_flwr.runtime.cores import core_count
from fbftl_flwr.runtime.errors import FbftlError
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.run_folder import RunFolder


class Worker:
    def __init__(self, home: str) -> None:
        os.environ["HOME"] = home
        name_this_process()
        self._stack = ExitStack()

    def enter(self, workspace: Workspace, attacker: bytes) -> None:
        Methods(workspace.scenario).of(ATTACK)  # A plug-in is imported from where it lies.
        self._guard = self._stack.enter_context(workspace.entered("A worker"))
        # Only now can the app's classes be imported.
        self._nodes = Nodes(workspace, ray.cloudpickle.loads(attacker))

    def leave(self) -> None:
        self._stack.close()

    def handle(self, message: Message, orders: Orders | None) -> Answer | FbftlError:
        try:
            answer = self._nodes.handle(message, orders)
        except FbftlError as error:
            return error
        return self._guard.refusal or answer


class Workers:
    """A node always runs on the same worker, which holds its state."""

    def __init__(self, actors: list[Any]) -> None:
        self.actors = actors

    @contextmanager
    def entered(self, workspace: Workspace, attacker: Attacker | None) -> Iterator["Workers"]:
        pickled = ray.cloudpickle.dumps(attacker)  # type: ignore[no-untyped-call]
        ray.get([actor.enter.remote(workspace, pickled) for actor in self.actors])
        yield self
        ray.get([actor.leave.remote() for actor in self.actors])

    def submit(self, message: Message, orders: Orders | None = None) -> Future[Answer]:
        actor = self.actors[message.metadata.dst_node_id % len(self.actors)]
        return mapped(actor.handle.remote(message, orders).future(), _raising)


def _raising(done: Future[Answer | FbftlError]) -> Answer:
    if isinstance(outcome := done.result(), FbftlError):
        raise outcome
    return outcome


def audit_on_ray(job: dict[str, Any]) -> None:
    scenario, gpus = Scenario.model_validate(job["scenario"]), torch.cuda.device_count()
    count = min(core_count(), scenario.clients.count, gpus * WORKERS_A_GPU or core_count())
    remote = ray.remote(num_cpus=1, num_gpus=1 / WORKERS_A_GPU if gpus else 0)(Worker)

    # Only Ray's own processes get the other home: the app may keep its data in the real one.
    with patch.dict(os.environ):
        move_home(job["scratch"])
        ray.init(
            "local",
            num_cpus=count,
            num_gpus=gpus,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=job["scratch"],
        )
    workers = Workers([remote.remote(str(Path.home())) for _ in range(count)])
    audit = AppAudit(Project.read(Path(job["app"])), scenario, RunFolder(Path(job["out"])))
    audit.run(workers.entered)


if __name__ == "__main__":
    serve_parent(audit_on_ray)
