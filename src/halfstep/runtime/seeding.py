"""Randomness as a function of keys, such as (seed, step, micro-batch), instead of history."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from halfstep.runtime import torch_compat

CPU = torch.device("cpu")


def derive(*keys: int | str) -> int:
    """Return a 63-bit seed that is the same for the same keys on every machine."""
    text = "/".join(map(str, keys))
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _torch_generators(device: torch.device) -> list[torch_compat.RandomGenerator]:
    """Return the CPU's global generator, and the device's if it has its own."""
    if device.type == "cuda":
        torch.cuda.init()
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    if device.type == "mps":
        return [torch.default_generator, torch_compat.mps_generator()]
    return [torch.default_generator]


def reseed(seed: int, device: torch.device = CPU) -> None:
    """Seed every global generator that a model or a data set may draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # it takes no more than 32 bits
    for generator in _torch_generators(device):
        generator.manual_seed(seed)


class RandomState:
    """A copy of the state of Python's, NumPy's and PyTorch's global generators."""

    def __init__(self, device: torch.device = CPU) -> None:
        self._python_state = random.getstate()
        self._numpy_state = np.random.get_state()
        self._torch_states = [
            (generator, generator.get_state()) for generator in _torch_generators(device)
        ]

    def restore(self) -> None:
        """Put the generators back as they were when this copy was made."""
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)
        for generator, state in self._torch_states:
            generator.set_state(state)


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Restore the global generators after the block."""
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore()


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators for the block, and restore them after it."""
    with preserved(device):
        reseed(seed, device)
        yield
