"""Finding the largest batch that a model can train on within a memory limit."""

from collections.abc import Callable

import torch
from torch import nn

from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner

_MAX_GROWTH = 4
"""A size that is tried is at most this many times the one before it."""


def largest_batch_size(
    model: nn.Module,
    loss_fn: Callable,
    make_batch: Callable[[int], object],
    pass_config: PassConfig,
    limit_bytes: float,
) -> int:
    """Return the largest ``size`` for which training on ``make_batch(size)`` fits in the limit.

    Bytes are counted as ``--memory-limit`` counts them. The search extrapolates from the peaks of
    the last two sizes, and reports only a size that it has run.
    """
    runner = Runner(model, torch.optim.AdamW(model.parameters()), loss_fn)

    def peak_bytes(size: int) -> int:
        micro_batches = [MicroBatch(make_batch(size), (0,))]
        return runner.attempt(micro_batches, pass_config, measure_memory=True).peak_bytes

    first_sizes = (24, 32) if pass_config.recompute else (8, 12)
    with runner.transaction(0):
        peaks = {size: peak_bytes(size) for size in first_sizes}
        while True:
            previous, last = list(peaks)[-2:]
            spare_bytes = limit_bytes - peaks[last]
            spare_rows = spare_bytes * (last - previous) / (peaks[last] - peaks[previous])
            next_size = min(int(last + spare_rows), _MAX_GROWTH * last)
            if next_size in peaks:
                return max(size for size, peak in peaks.items() if peak <= limit_bytes)
            peaks[next_size] = peak_bytes(next_size)
