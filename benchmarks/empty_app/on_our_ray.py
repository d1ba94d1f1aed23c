"""The empty app, started as `fbftl run --engine ray` starts an audit."""

import sys
from pathlib import Path


def simulate(job):
    import empty

    from fbftl_flwr.engines.futures_grid import empty_context
    from fbftl_flwr.engines.ray_simulation import RayGrid
    from fbftl_flwr.engines.ray_workers import start_ray, start_workers

    start_ray(job["scratch"])
    workers = start_workers(lambda: empty.client, [], empty.CLIENTS)
    grid = RayGrid([workers[node % len(workers)] for node in range(empty.CLIENTS)])
    empty.server(grid, empty_context())
    sys.stdout.flush()


if __name__ == "__main__":
    from fbftl_flwr.engines.children import serve_parent
    from fbftl_flwr.engines.ray_launcher import in_ray_process
    from fbftl_flwr.store.run_folder import RunFolder

    if sys.argv[1:]:
        in_ray_process("on_our_ray", {}, RunFolder(Path(sys.argv[1])))
    else:
        serve_parent(simulate)
