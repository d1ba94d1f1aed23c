"""Saving a long training now and then, so that a killed one goes on where it was."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fbftl_flwr.disk import cache
from fbftl_flwr.disk.files import text_to_array
from fbftl_flwr.disk.hashing import digest_of

SECONDS_BETWEEN = 30.0
KIND = "pretrained"

# The key of the work in hand, and those of the trainings that it has begun.
_work: ContextVar[tuple[str | None, list[str]]] = ContextVar("work")


@contextmanager
def checkpointing(key: str | None) -> Iterator[None]:
    """Every `fit` inside saves its progress, a defence's too. `key` digests all that they read."""
    begun: list[str] = []
    token = _work.set((key, begun))
    try:
        yield
    finally:
        _work.reset(token)
    for own in begun:
        cache.discard(KIND, own)


@dataclass
class Checkpoint:
    """All that one training changes as it goes. `tensors` are those outside the module."""

    module: nn.Module
    tensors: list[Tensor]
    rng: np.random.Generator
    device: torch.device

    def __post_init__(self) -> None:
        work, begun = _work.get((None, list[str]()))
        self._key = work and digest_of(work, len(begun))
        if self._key:
            begun.append(self._key)
        self._saved_at = time.monotonic()

    def restore(self) -> int:
        """The steps that were already done."""
        if not self._key or (arrays := cache.load(KIND, self._key)) is None:
            return 0
        for number, tensor in enumerate(self._state()):
            tensor.copy_(torch.from_numpy(arrays[str(number)]))
        done, self.rng.bit_generator.state = json.loads(arrays["progress"].tobytes())
        torch.set_rng_state(torch.from_numpy(arrays["generator"]))
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(torch.from_numpy(arrays["gpu generator"]), self.device)
        return int(done)

    def save_if_due(self, done: int) -> None:
        if not self._key or time.monotonic() - self._saved_at < SECONDS_BETWEEN:
            return
        arrays = {str(number): value.cpu().numpy() for number, value in enumerate(self._state())}
        arrays["progress"] = text_to_array([done, self.rng.bit_generator.state])
        arrays["generator"] = torch.get_rng_state().numpy()
        if self.device.type == "cuda":
            arrays["gpu generator"] = torch.cuda.get_rng_state(self.device).numpy()
        cache.save(KIND, self._key, arrays)
        self._saved_at = time.monotonic()

    def _state(self) -> list[Tensor]:
        return [*self.module.state_dict().values(), *self.tensors]
