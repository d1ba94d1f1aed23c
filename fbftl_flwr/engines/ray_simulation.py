"""Flower's simulation on Ray. Run as a child of `ray_launcher`, which prepares its environment."""

import logging
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from fbftl_flwr.client_app import build_client_app, simulated_host
from fbftl_flwr.engines.children import serve_parent
from fbftl_flwr.engines.ray_launcher import move_home
from fbftl_flwr.runtime.cores import core_count
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.server_app.audit import Audit

# Each worker holds a CUDA context and a copy of the backbone.
WORKERS_A_GPU = 4
# Flower hands each node one message every 0.1 s, and its bookkeeping grows with the nodes.
MAX_NODES = 32


def simulate(job: dict[str, Any]) -> None:
    scenario = Scenario.model_validate(job["scenario"])
    audit = Audit(scenario, Path(job["out"]), resume=job["resume"])
    on_gpu = audit.plan.pretrainer.initial.device.type == "cuda"
    gpus = torch.cuda.device_count() if on_gpu else 0
    workers = min(core_count(), scenario.clients.sampled, gpus * WORKERS_A_GPU or core_count())
    # Ray shows each worker only its own GPU, under the index 0.
    device = "cuda" if on_gpu else "cpu"
    for_clients = scenario.model_copy(update={"device": device}).model_dump_json()
    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        audit.run(grid, simulated=True)

    move_home(job["scratch"])
    logging.getLogger("flwr").setLevel(logging.ERROR)
    run_simulation(
        server_app,
        build_client_app(lambda message, context: simulated_host(context.run_id, for_clients)),
        num_supernodes=min(scenario.clients.count, max(MAX_NODES, 2 * workers)),
        backend_config={
            "client_resources": {"num_cpus": 1, "num_gpus": 1 / WORKERS_A_GPU if gpus else 0},
            "init_args": {
                "address": "local",
                "num_cpus": workers,
                "num_gpus": gpus,
                "log_to_driver": False,
                "_temp_dir": job["scratch"],
            },
        },
    )


if __name__ == "__main__":
    serve_parent(simulate)
