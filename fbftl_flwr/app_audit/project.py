"""A Flower app's folder, and the scenario in which it is audited."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fbftl_flwr.methods.plugins import is_import_path
from fbftl_flwr.methods.stages import AGGREGATOR, DEFENCES, PREAGGREGATION
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.app_section import SERVER_TEST
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.scenario.loading import Source, anchor, read_file, validate
from fbftl_flwr.scenario.schema import MAX_ROUNDS, Scenario, suggest

FLOWER = "tool.flwr.app"


@dataclass(frozen=True)
class Project:
    folder: Path
    entries: dict[str, Any]  # All of its pyproject.toml, under dotted keys.

    @classmethod
    def read(cls, folder: Path) -> "Project":
        folder = folder.expanduser().resolve()
        if not (file := folder / "pyproject.toml").is_file():
            raise InputError(f"{folder} is not a Flower app: it has no pyproject.toml")
        project = cls(folder, flatten(read_file(file)[0]))
        for component in ("serverapp", "clientapp"):
            if not is_import_path(project.component(component)):
                raise InputError(f"{file} names no {component} in [{FLOWER}.components]")
        return project

    @property
    def name(self) -> str:
        return str(self.entries.get("project.name", self.folder.name))

    def component(self, name: str) -> str:
        return str(self.entries.get(f"{FLOWER}.components.{name}", ""))

    def run_config(self, scenario: Scenario) -> dict[str, Any]:
        return self._table(f"{FLOWER}.config") | flatten(scenario.app.config)

    def scenario(self, source: Source | Scenario, overrides: Mapping[str, Any]) -> Scenario:
        """`overrides` win over `source`, and that over the app's `[tool.fbftl]` table."""
        table = {
            f"app.{key}" if key in ("model", "test") else key: value
            for key, value in self._table("tool.fbftl").items()
        }
        if isinstance(source, Scenario):
            values, folder = source.model_dump(exclude_defaults=True), Path.cwd()
            values.setdefault("clients", {})["attackers"] = source.clients.attackers
        else:
            values, folder = read_file(source)
        flat = anchor(table, self.folder) | anchor(values, folder) | anchor(overrides, Path.cwd())
        if "rounds" in flat:
            own = [key for key in self._table(f"{FLOWER}.config") if "round" in key.lower()]
            hint = f"; set app.config.{own[0]}" if own else ""
            raise InputError(f"rounds: the app decides how many there are{hint}")
        scenario = validate(flat | {"rounds": MAX_ROUNDS})
        if problems := list(self._problems(scenario)):
            raise InputError("\n".join(problems))
        return scenario

    def _problems(self, scenario: Scenario) -> Iterator[str]:
        settings, own = flatten(scenario.model_dump()), self._table(f"{FLOWER}.config")
        for stage in DEFENCES:
            # Unlike an unread key, this is refused: the result would pass for that defence's.
            if stage not in (PREAGGREGATION, AGGREGATOR) and settings[stage.key] != stage.off:
                yield f"{stage.key}: around an app, only the aggregation can be changed"
        for key, path in (("model", scenario.app.model), ("test", scenario.app.test)):
            if path and not is_import_path(path) and (key, path) != ("test", SERVER_TEST):
                yield f"app.{key}: expected module:name or file.py:name, not {path!r}"
        for key, value in flatten(scenario.app.config).items():
            if key not in own:
                hint = f"; {suggest(key, own)}" if own else ""
                yield f"app.config.{key}: the app's run config has no such key{hint}"
            elif not isinstance(value, bool | int | float | str):
                yield f"app.config.{key}: Flower takes only numbers, text, true and false"

    def _table(self, name: str) -> dict[str, Any]:
        start = f"{name}."
        return {k.removeprefix(start): v for k, v in self.entries.items() if k.startswith(start)}
