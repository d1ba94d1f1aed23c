"""Puts the experiments' scenario files inside the package when a wheel is built.

An editable install and Flower's bundle both read them where they lie.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ShipExperiments(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        for path in Path(self.root, "experiments").glob("*.toml"):
            build_data["force_include"][str(path)] = f"fbftl_flwr/experiments/{path.name}"
