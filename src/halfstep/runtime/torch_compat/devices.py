"""A CPU's instructions, the generator of Apple's GPU, and CUDA's allocator."""

from typing import Protocol

import torch
from torch import Tensor

from halfstep.runtime.torch_compat.lookup import find


def cpu_has_instructions(flag: str) -> bool:
    """Return whether PyTorch finds ``"avx512_bf16"`` or ``"amx_fp16"`` on this x86 processor."""
    is_supported = find(f"torch.cpu:_is_{flag}_supported")
    return is_supported is not None and bool(is_supported())


class RandomGenerator(Protocol):
    """The part of ``torch.Generator`` that seeding needs."""

    def manual_seed(self, seed: int, /) -> object:
        """Seed the generator."""

    def get_state(self) -> Tensor:
        """Return a copy of the generator's state."""

    def set_state(self, state: Tensor, /) -> object:
        """Restore a state from ``get_state``."""


class _PublicMpsGenerator:
    """The generator of Apple's GPU, through the public functions of ``torch.mps``."""

    manual_seed = staticmethod(torch.mps.manual_seed)
    get_state = staticmethod(torch.mps.get_rng_state)
    set_state = staticmethod(torch.mps.set_rng_state)


def mps_generator() -> RandomGenerator:
    """Return the global random generator of Apple's GPU."""
    get_generator = find("torch.mps:_get_default_mps_generator")
    generator: RandomGenerator = _PublicMpsGenerator() if get_generator is None else get_generator()
    return generator


def abandon_capture(pool: object) -> None:
    """Tell CUDA's caching allocator that a rejected capture has stopped using ``pool``.

    It counts a pool's users, and frees none of its memory while one is left.
    """
    # The function's name depends on PyTorch's version.
    stop_allocating = find("torch:_C._cuda_endAllocateToPool") or find(
        "torch:_C._cuda_endAllocateCurrentStreamToPool"
    )
    if stop_allocating is None:
        return
    device_index = torch.cuda.current_device()
    try:
        stop_allocating(device_index, pool)
    except RuntimeError:
        return  # this PyTorch has cleaned up by itself, and must not count the user off twice
    release_pool = find("torch:_C._cuda_releasePool")
    if release_pool is not None:
        release_pool(device_index, pool)
