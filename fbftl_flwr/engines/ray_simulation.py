"""Clients on Ray's workers. Run as a child of `ray_launcher`, which prepares its environment."""

from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Error, Message
from ray.exceptions import RayError

from fbftl_flwr.engines.children import Job, serve_parent
from fbftl_flwr.engines.futures_grid import FuturesGrid, empty_context, mapped
from fbftl_flwr.engines.ray_workers import start_ray, start_workers
from fbftl_flwr.runtime.errors import brief
from fbftl_flwr.scenario.schema import Scenario


class RayGrid(FuturesGrid):
    """Each worker is a node, and holds a `ClientApp`."""

    def __init__(self, workers: list[Any]) -> None:
        super().__init__()
        self.workers = workers

    def get_node_ids(self) -> Iterable[int]:
        return range(len(self.workers))

    def deliver(self, message: Message) -> Future[Message]:
        def reply(done: Future[Message]) -> Message:
            try:
                return done.result()
            except RayError as error:
                return Message(Error(0, f"its worker failed: {brief(error)}"), reply_to=message)

        node = message.metadata.dst_node_id
        called = self.workers[node].call.remote("__call__", message, empty_context(node))
        return mapped(called.future(), reply)


def _client_app(scenario: Scenario) -> object:
    from fbftl_flwr.client_app import build_client_app
    from fbftl_flwr.client_app.host import ClientHost

    host = ClientHost(scenario, simulated=True)
    return build_client_app(lambda message, context: host)


def simulate(job: Job) -> None:
    start_ray(job["scratch"], "torch")
    from fbftl_flwr.engines.cards import cards_for

    scenario = Scenario.model_validate(job["scenario"])
    cards = cards_for(scenario.device)
    make = partial(_client_app, scenario.model_copy(update={"device": "cuda" if cards else "cpu"}))
    grid = RayGrid(start_workers(make, cards, scenario.clients.sampled, replaced=True))
    from fbftl_flwr.server_app.audit import Audit

    Audit(scenario, Path(job["out"]), resume=job["resume"]).run(grid, simulated=True)


if __name__ == "__main__":
    serve_parent(simulate)
