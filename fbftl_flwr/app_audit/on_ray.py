"""An app's nodes on Ray. Run as a child of `ray_launcher`, which prepares its environment."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from flwr.app import Message

from fbftl_flwr.app_audit.app_audit import AppAudit
from fbftl_flwr.app_audit.nodes import Answer, Nodes, Orders
from fbftl_flwr.app_audit.poisoning import Attacker
from fbftl_flwr.app_audit.project import Project
from fbftl_flwr.app_audit.workspace import Workspace
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.engines.cards import cards_for
from fbftl_flwr.engines.children import serve_parent
from fbftl_flwr.engines.futures_grid import mapped
from fbftl_flwr.engines.ray_workers import start_ray, start_workers
from fbftl_flwr.methods.stages import ATTACK
from fbftl_flwr.runtime.compute import pick_device
from fbftl_flwr.runtime.errors import FbftlError
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.wire.flower_internals import name_this_process


class Worker:
    def __init__(self) -> None:
        pick_device()  # Makes its GPU repeatable, if it has one.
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
        ray.get([actor.call.remote("enter", workspace, pickled) for actor in self.actors])
        yield self
        ray.get([actor.call.remote("leave") for actor in self.actors])

    def submit(self, message: Message, orders: Orders | None = None) -> Future[Answer]:
        actor = self.actors[message.metadata.dst_node_id % len(self.actors)]
        return mapped(actor.call.remote("handle", message, orders).future(), _raising)


def _raising(done: Future[Answer | FbftlError]) -> Answer:
    if isinstance(outcome := done.result(), FbftlError):
        raise outcome
    return outcome


def audit_on_ray(job: dict[str, Any]) -> None:
    scenario = Scenario.model_validate(job["scenario"])
    start_ray(job["scratch"])
    workers = Workers(start_workers(Worker, cards_for(scenario.device), scenario.clients.count))
    audit = AppAudit(Project.read(Path(job["app"])), scenario, RunFolder(Path(job["out"])))
    audit.run(workers.entered)


if __name__ == "__main__":
    serve_parent(audit_on_ray)
