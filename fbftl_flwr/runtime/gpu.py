"""Finding a GPU that works, making it repeatable, and keeping the host from waiting for it."""

import logging
import os
from functools import cache

import torch
from torch import Tensor

from fbftl_flwr.runtime.errors import brief

log = logging.getLogger(__name__)


@cache
def fault_of(index: int) -> str | None:
    """Why this card cannot be used. PyTorch also lists cards for which it has no kernels."""
    try:
        torch.ones(1, device=torch.device("cuda", index)).add(1).item()
    except RuntimeError as error:
        reason = brief(error, 120)
        log.warning("PyTorch %s cannot use cuda:%d (%s)", torch.__version__, index, reason)
        return reason
    return None


@cache
def make_repeatable() -> None:
    """For the rest of the process. A twin would otherwise differ from its federation by noise."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    # A user's network may hold an operation that has no repeatable form; PyTorch then names it.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """For a step's indices and random draws: a plain copy waits for all work queued on a GPU."""
    if device.type == "cpu" or tensor.is_cuda:
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
