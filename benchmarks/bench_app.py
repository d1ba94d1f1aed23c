"""`fbftl audit`, with both of its arms, beside one `flwr run` of the same app."""

import re
import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from measure import Row, flwr_run, options, timed

NODES = 5
SIZES = {"small": {"images": 200, "width": 8}, "large": {"images": 1000, "width": 96}}


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    app = shutil.copytree(Path(__file__).with_name("audited_app"), scratch / "app")
    for size, config in SIZES.items():
        settings = {f"app.config.{key}": value for key, value in config.items()}
        settings |= {"attack.name": "square", "clients.count": NODES, "clients.attackers": 2}
        command = ["fbftl", "audit", app, *options(settings), "--out", scratch / size]
        audit = timed(*command, FBFTL_CACHE=scratch / "cache")
        plain = flwr_run(app, scratch, NODES, config)
        spent = re.findall(r"federating took ([\d.]+)", (scratch / size / "app.log").read_text())
        yield {
            "app": size,
            "audit_seconds": round(audit.seconds, 1),
            "app_seconds": round(sum(map(float, spent)), 1),
            "flwr_run_seconds": round(plain.seconds, 1),
        }
