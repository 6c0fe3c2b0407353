"""Randomness as a function of keys, such as (seed, step, micro-batch), instead of history."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def derive(*keys: int | str) -> int:
    """A 63-bit seed that is the same for the same keys on every machine."""
    digest = hashlib.blake2b("/".join(map(str, keys)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        torch.cuda.init()
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    if device.type == "mps":
        return [torch.default_generator, torch.mps._get_default_mps_generator()]
    return [torch.default_generator]


def reseed(seed: int, device: torch.device = CPU) -> None:
    """Seed every global generator that a model or a data set may draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _generators(device):
        generator.manual_seed(seed)


class RandomState:
    """A copy of the global generators' state."""

    def __init__(self, device: torch.device = CPU) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch = [(generator, generator.get_state()) for generator in _generators(device)]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in self._torch:
            generator.set_state(state)


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Leave the global generators as they were found."""
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore()


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    with preserved(device):
        reseed(seed, device)
        yield
