"""Seeding the global generators that an app's code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from fbftl_flwr.runtime.seeding import derive_seed


@contextmanager
def seeded(seed: int, *purpose: str | int) -> Iterator[None]:
    """The generators are put back, so that what one node draws never shifts another's draws."""
    own = derive_seed(seed, *purpose)
    python, numpy = random.getstate(), np.random.get_state()
    # `np.random.default_rng()` would otherwise ask the operating system for its seed.
    entropy = patch("numpy.random.bit_generator.randbits", random.Random(own + 1).getrandbits)
    with torch.random.fork_rng(range(torch.cuda.device_count())), entropy:
        random.seed(own)
        np.random.seed(own % 2**32)
        torch.default_generator.manual_seed(own)
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(own)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
