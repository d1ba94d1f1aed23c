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
from fbftl_flwr.runtime.errors import InputError, is_out_of_memory
from fbftl_flwr.runtime.gpu import fault_of, make_repeatable
from fbftl_flwr.runtime.progress import track

Item = TypeVar("Item")
Output = TypeVar("Output")
Positions = TypeVar("Positions", slice, torch.Tensor)

# A GPU gets one chunk at a time for each `CHUNK_BYTES` that are free: a few times what one needs.
CHUNK_BYTES = 2**29
MOST_JOINED = 32

_joined: dict[torch.device, int] = {}
_global_generator = threading.RLock()


def pick_device(name: str = "auto") -> torch.device:
    """`auto` and `cuda` take the first GPU that works."""
    if name == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = [index for index in range(count) if name in ("auto", "cuda", f"cuda:{index}")]
    for index in cards:
        if fault_of(index) is None:
            make_repeatable()
            return torch.device("cuda", index)
    if name == "auto":
        return torch.device("cpu")
    problem = f"cannot use it ({fault_of(cards[0])})" if cards else "sees no such GPU"
    raise InputError(f"device: {name} was asked for, but PyTorch {problem}")


@cache
def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware computes in it; emulating it is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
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


def map_batches(
    function: Callable[[Positions], Output],
    chunks: Sequence[Positions],
    device: torch.device,
    task: str,
) -> list[Output]:
    """As `map_chunks`, for work in which no image affects another, and which may be repeated.

    A GPU gets neighbouring chunks joined, and half as many from then on if its memory runs out.
    """
    if device.type == "cpu":
        return map_chunks(function, chunks, device, task)
    outputs: list[Output] = []
    done = 0
    with threads(1):
        for position in track(range(len(chunks)), len(chunks), task):
            while done <= position:
                batch = chunks[done : done + _chunks_at_once(device)]
                try:
                    outputs.append(function(_join(batch)))
                    done += len(batch)
                except RuntimeError as error:
                    if len(batch) == 1 or not is_out_of_memory(error):
                        raise
                    _joined[device] = len(batch) // 2
    return outputs


def _chunks_at_once(device: torch.device) -> int:
    """A power of two, and settled once, since a batch's size changes a GPU's rounding."""
    if device not in _joined:
        fitting = max(1, min(MOST_JOINED, torch.cuda.mem_get_info(device)[0] // CHUNK_BYTES))
        _joined[device] = 1 << fitting.bit_length() - 1
    return _joined[device]


def _join(chunks: Sequence[Positions]) -> Positions:
    if isinstance(chunks[0], slice):
        return slice(chunks[0].start, chunks[-1].stop)
    return torch.cat(list(chunks))


def chunk_size(image_shape: Sequence[int], at_32_pixels: int) -> int:
    """Images to a chunk on any device, scaled so that activations take about the same memory."""
    return max(2, min(1024, at_32_pixels * 32 * 32 // (image_shape[-2] * image_shape[-1])))
