"""Monotonic alignment search (Kim et al., 2020): the likeliest durations of a text's symbols.

The reference is in NumPy, with a few vector operations for each frame of the whole batch. The
Triton kernel in ``monotonic_kernels`` adds the same numbers in the same order, so both agree.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.ops.lengths import Lengths, lengths_on
from halfstep.runtime.cuda.kernels import TRITON


def best_durations(scores: Tensor, frames: Lengths, symbols: Lengths) -> Tensor:
    """Share each row's frames among its symbols, in order, so that their scores' sum is highest.

    ``scores`` is ``(batch, time, width)``, with ``frames`` real frames and ``symbols`` real symbols
    in each row. The result is ``(batch, width)`` integers: at least 1 for a real symbol, and 0 for
    padding. Of equal alignments, the one that moves on soonest wins. A row with fewer frames than
    symbols gives its first symbols none.

    The reference waits for the device, so only the Triton kernel can be part of a CUDA graph.
    """
    if not len(frames) == len(symbols) == len(scores):
        raise ValueError(f"The search needs both lengths for each of {len(scores)} rows.")
    scores = scores.detach().float()
    if TRITON.is_on:
        from halfstep.ops import monotonic_kernels

        device = scores.device
        return monotonic_kernels.best_durations(
            scores.contiguous(), lengths_on(device, frames), lengths_on(device, symbols)
        )

    best = _best_sums(scores.cpu().numpy())
    durations = _trace_back(best, _on_host(frames), _on_host(symbols))
    return torch.from_numpy(durations).to(scores.device)


def _on_host(lengths: Lengths) -> NDArray[np.int64]:
    return torch.as_tensor(lengths, dtype=torch.long).cpu().numpy()


def _best_sums(scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """Give ``(time + 1, batch, width + 1)``: the best sum of so many frames and so many symbols.

    A sum depends only on earlier frames and symbols, so padding needs no mask.
    """
    batch, time, width = scores.shape
    best = np.full((time + 1, batch, width + 1), -np.inf, np.float32)
    best[0, :, 0] = 0
    with np.errstate(invalid="ignore", over="ignore"):  # the loss reports what is not finite
        for frame in range(time):
            sums = best[frame + 1, :, 1:]
            np.maximum(best[frame, :, 1:], best[frame, :, :-1], out=sums)
            sums += scores[:, frame]
    return best


def _trace_back(
    best: NDArray[np.float32], frames: NDArray[np.int64], symbols: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Follow each row's best path from its end, and count the frames of each symbol."""
    is_first_frame = best[:, :, :-1] > best[:, :, 1:]
    durations = np.zeros(is_first_frame.shape[1:], np.int64)
    for row, (end, count) in enumerate(zip(frames.tolist(), symbols.tolist(), strict=True)):
        if not count:
            continue
        symbol = count - 1
        for frame in range(end - 1, 0, -1):
            # The first test keeps the path whole even if the scores are NaN.
            if symbol and (symbol >= frame or is_first_frame[frame, row, symbol]):
                durations[row, symbol] = end - frame
                end = frame
                symbol -= 1
        durations[row, symbol] = end
    return durations
