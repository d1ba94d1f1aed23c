"""The app's network and test data: where the scenario says, or where the app leaves no doubt."""

import inspect
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from flwr.app import Context, Message
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader

from fbftl_flwr.app_audit.nodes import AppGrid, Nodes, server_context
from fbftl_flwr.app_audit.randomness import seeded
from fbftl_flwr.app_audit.strategy_hook import hooking_strategies
from fbftl_flwr.app_audit.workspace import Workspace
from fbftl_flwr.engines.futures_grid import mapped
from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.scenario.app_section import SERVER_TEST

MODEL_NAME = re.compile(r"^((get|load|build|create|make|init\w*)_)\w*(model|net|network)$")
TEST_NAME = re.compile(r"(?=.*(test|central))(?=.*(load|data|set))")


class _FirstRoundReached(BaseException):
    """Not an `Exception`, which the app might catch."""


@dataclass
class Evaluated:
    """What the ServerApp uses to evaluate its initial model."""

    networks: dict[type, nn.Module] = field(default_factory=dict)
    loaders: dict[int, DataLoader[Any]] = field(default_factory=dict)  # By their data set's id.


class Finder:
    """To be used inside the workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.scenario = workspace, workspace.scenario
        self.run_config = workspace.run_config
        self.server_app = workspace.component("serverapp")
        self.nodes = Nodes(workspace)

    def network(self) -> tuple[str, nn.Module]:
        if path := self.scenario.app.model:
            maker = self.workspace.load(path, "app.model")
            if isinstance(maker, type) and self._lacks(maker) and maker in self._evaluated.networks:
                return path, self._evaluated.networks[maker]
            if not isinstance(network := self._call(maker, "app.model"), nn.Module):
                raise InputError(f"app.model: {path} gave no torch.nn.Module")
            return path, network
        if len(seen := _outermost(self._evaluated.networks)) == 1:
            return _path_of(type(seen[0])), seen[0]
        makers = [
            each
            for each in self._defined()
            if (issubclass(each, nn.Module) if isinstance(each, type) else _named(each, MODEL_NAME))
        ]
        built = {maker: self._try(maker) for maker in makers}
        networks = {maker: each for maker, each in built.items() if isinstance(each, nn.Module)}
        parts = {
            type(part) for each in networks.values() for part in each.modules() if part is not each
        }
        # A function that returns one of the app's classes may also give it its weights.
        parts |= {type(each) for maker, each in networks.items() if not isinstance(maker, type)}
        candidates = [maker for maker in makers if maker not in parts]
        if len(candidates) == 1 and candidates[0] in networks:
            return _path_of(candidates[0]), networks[candidates[0]]
        raise _doubt("app.model", "the class or function that gives its network", candidates)

    def test(self) -> tuple[str, Any]:
        if (path := self.scenario.app.test) not in (None, SERVER_TEST):
            source = self._call(self.workspace.load(str(path), "app.test"), "app.test")
            if not _is_data(source):
                raise InputError(f"app.test: {path} gave no single Dataset or DataLoader")
            return str(path), source
        if len(loaders := list(self._evaluated.loaders.values())) == 1:
            return SERVER_TEST, loaders[0]
        functions = [each for each in self._defined() if not isinstance(each, type)]
        likely = [each for each in functions if _named(each, TEST_NAME)]
        if len(likely) == 1 and not path and _is_data(source := self._try(likely[0])):
            return _path_of(likely[0]), source
        others = [each for each in functions if re.search("load|data", each.__name__)]
        raise _doubt(
            "app.test", "a function that gives its test Dataset or DataLoader", likely or others
        )

    @cached_property
    def _evaluated(self) -> Evaluated:
        """Run the ServerApp up to its first round. Its initial evaluation shows both."""
        seen, iterate = Evaluated(), DataLoader.__iter__

        def note_network(module: nn.Module, inputs: Any) -> None:
            if next(module.parameters(), None) is not None:
                seen.networks.setdefault(type(module), module)

        def note_loader(loader: DataLoader[Any]) -> Any:
            if not torch.is_grad_enabled():  # Otherwise the server may be training on it.
                seen.loaders[id(loader.dataset)] = loader
            return iterate(loader)

        def stop(*_: Any) -> Any:
            raise _FirstRoundReached

        def deliver(message: Message) -> Future[Message]:
            if message.metadata.message_type.startswith("train"):
                stop()
            return mapped(self.nodes.submit(message), lambda done: done.result()[0])

        with (
            suppress(_FirstRoundReached),
            seeded(self.scenario.seed, "server"),
            hooking_strategies(stop, stop),
            register_module_forward_pre_hook(note_network),
            patch.object(DataLoader, "__iter__", note_loader),
        ):
            self.server_app(AppGrid(self.scenario.clients.count, deliver), self._context)
        return seen

    @property
    def _context(self) -> Context:
        return server_context(self.run_config)

    def _defined(self) -> Iterator[Any]:
        for module in self.workspace.modules():
            for value in list(vars(module).values()):
                is_code = isinstance(value, type) or inspect.isfunction(inspect.unwrap(value))
                if is_code and value.__module__ == module.__name__:
                    yield value

    def _arguments(self, function: Callable[..., Any]) -> dict[str, Any]:
        """A parameter takes the run config's value of the same name."""
        known = {re.sub(r"\W", "_", key): value for key, value in self.run_config.items()}
        known |= {"context": self._context, "run_config": dict(self.run_config)}
        return {
            name: known[name] for name in inspect.signature(function).parameters if name in known
        }

    def _lacks(self, function: Callable[..., Any]) -> str:
        try:
            inspect.signature(function).bind(**self._arguments(function))
        except TypeError as error:
            return str(error)
        return ""

    def _call(self, function: Any, key: str) -> Any:
        if not callable(function) or isinstance(function, nn.Module):
            raise InputError(f"{key}: name a class or a function, not {brief(function, 60)}")
        if lacking := self._lacks(function):
            raise InputError(
                f"{key}: {function.__name__} is {lacking}, which the run config lacks too; name a "
                "function that takes no argument, or only `context`"
            )
        return function(**self._arguments(function))

    def _try(self, function: Any) -> Any:
        return None if self._lacks(function) else self._call(function, "app")


def _outermost(networks: dict[type, nn.Module]) -> list[nn.Module]:
    inner = {id(part) for each in networks.values() for part in each.modules() if part is not each}
    return [each for each in networks.values() if id(each) not in inner]


def _named(function: Any, pattern: re.Pattern[str]) -> bool:
    return pattern.search(function.__name__.lower()) is not None


def _is_data(source: Any) -> bool:
    if isinstance(source, tuple | dict | torch.Tensor):
        return False
    return hasattr(source, "__getitem__") or hasattr(source, "__iter__")


def _path_of(value: Any) -> str:
    return f"{value.__module__}:{value.__name__}"


def _doubt(key: str, wanted: str, candidates: list[Any]) -> InputError:
    found = (
        f"Candidates: {', '.join(map(_path_of, candidates))}" if candidates else "None was found"
    )
    return InputError(
        f"{key}: name {wanted}, as module:name or file.py:name, with --set or in the app's "
        f"[tool.fbftl] table. {found}"
    )
