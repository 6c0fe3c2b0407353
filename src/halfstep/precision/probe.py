"""Timing one matmul, to rule out a hopeless precision before any step is tried in it."""

import math
import time
from collections.abc import Iterable

import torch
from torch import nn

from halfstep.precision.formats import HALF_DTYPES, Numerics
from halfstep.runtime.system import memory
from halfstep.runtime.system.hardware import synchronize

_ROUNDS = 6
_LEAST_SIZE = 512


def matmul_gflops(precisions: Iterable[str], device: torch.device) -> dict[str, float]:
    """Measure the GFLOP/s of a large square matmul in each precision, as a step would compute it.

    The precisions take turns for a few rounds, and the best time of each counts.
    """
    size = 4096 if device.type == "cuda" else 512
    while size > _LEAST_SIZE and _bytes_needed(size) > _room(device):
        size //= 2
    best_seconds = dict.fromkeys(precisions, math.inf)
    for _ in range(_ROUNDS):
        for precision in best_seconds:
            seconds = _time_matmul(size, precision, device)
            best_seconds[precision] = min(best_seconds[precision], seconds)
    flops = 2 * size**3
    return {precision: flops / seconds / 1e9 for precision, seconds in best_seconds.items()}


def _bytes_needed(size: int) -> int:
    """Count the input and the output in fp32, and as much again for cuBLAS's workspace."""
    return 4 * size**2 * torch.float32.itemsize


def _room(device: torch.device) -> float:
    return memory.capacity(device, limit=None) - torch.cuda.memory_allocated(device)


def _time_matmul(size: int, precision: str, device: torch.device) -> float:
    dtype = HALF_DTYPES.get(precision, torch.float32)
    matrix = torch.full((size, size), 0.01, dtype=dtype, device=device)
    # A CPU's kernels are chosen by the size of the model's weights.
    model = nn.ParameterList([nn.Parameter(matrix, requires_grad=False)])
    with Numerics(precision).kernels(model, device):
        synchronize(device)
        start = time.perf_counter()
        torch.mm(matrix, matrix)
        synchronize(device)
        return time.perf_counter() - start
