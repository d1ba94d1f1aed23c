"""Devices, precision and threads.

Thread counts and batch boundaries change float sums. So work is cut into fixed chunks, each
computed by one thread, and the number of cores changes only how many run at once.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

from fbftl_flwr.runtime.cores import core_count
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.runtime.progress import track

Item = TypeVar("Item")
Output = TypeVar("Output")

_global_generator = threading.RLock()


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: {name} was asked for, but PyTorch sees no such GPU")
    return device


@cache
def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware computes in it; emulating it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def mixed_precision(device: torch.device) -> torch.autocast:
    enabled = fast_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Set the calling thread's PyTorch thread count for a while."""
    before = torch.get_num_threads()
    if before == count:  # Setting it, even to the same value, empties oneDNN's kernel cache.
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def seeded_torch(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Borrow the global generator, which initialisers and dropout insist on, and put it back."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _global_generator, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


def use_one_thread() -> None:
    """Initialiser for worker threads."""
    torch.get_num_threads()  # The first call in a thread applies the default; get it over with.
    torch.set_num_threads(1)


@cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), "fbftl-chunk", use_one_thread)


def map_chunks(
    function: Callable[[Item], Output], chunks: Sequence[Item], device: torch.device, task: str
) -> list[Output]:
    """Apply `function` to each chunk, in order, with one thread to a chunk."""
    with threads(1):
        shared = device.type == "cpu" and len(chunks) > 1
        outputs = _on_workers(function, chunks) if shared else map(function, chunks)
        return list(track(outputs, len(chunks), task))


def _on_workers(function: Callable[[Item], Output], chunks: Sequence[Item]) -> Iterator[Output]:
    """The caller takes back a chunk that no worker has begun: they may be waiting for its lock."""
    futures = [_workers().submit(function, chunk) for chunk in chunks]
    try:
        for future, chunk in zip(futures, chunks, strict=True):
            yield function(chunk) if future.cancel() else future.result()
    finally:
        for future in futures:
            future.cancel()


def chunk_size(image_shape: Sequence[int], device: torch.device, at_32_pixels: int) -> int:
    """Images to a chunk, scaled so that its activations take about the same memory."""
    budget = at_32_pixels * 32 * 32 * (1 if device.type == "cpu" else 32)
    return max(2, min(1024, budget // (image_shape[-2] * image_shape[-1])))
