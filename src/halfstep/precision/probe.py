"""A timing of one matrix product, to rule out a hopeless precision before any step is tried."""

import math
import time
from collections.abc import Iterable

import torch
from torch import nn

from halfstep.precision.formats import HALF, Numerics
from halfstep.runtime.system.hardware import synchronize


def matmul_rates(precisions: Iterable[str], device: torch.device) -> dict[str, float]:
    """GFLOP/s of a large product in each precision, as a step would compute it, timed in turn."""
    size = 4096 if device.type == "cuda" else 512
    best = dict.fromkeys(precisions, math.inf)
    for name in list(best) * 6:
        x = torch.full((size, size), 0.01, dtype=HALF.get(name, torch.float32), device=device)
        holder = nn.ParameterList([nn.Parameter(x, requires_grad=False)])
        with Numerics(name).kernels(holder, device):
            synchronize(device)
            start = time.perf_counter()
            torch.mm(x, x)
            synchronize(device)
            best[name] = min(best[name], time.perf_counter() - start)
    return {name: 2 * size**3 / seconds / 1e9 for name, seconds in best.items()}
