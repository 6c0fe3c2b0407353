"""A linear layer on audio samples beside the features of their frames, as in WaveRNN.

The reference implementation repeats each frame's features for all of its samples, concatenates the
two and calls ``F.linear``. Here the frames' part is computed once a frame.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def conditioned_linear(x: Tensor, by_frame: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply ``weight (outputs, inputs + features)`` to each sample beside its frame's features.

    ``x (frames * hop * batch, inputs)`` and ``by_frame (frames, 1, batch, features)`` give
    ``(frames * hop * batch, outputs)``.
    """
    sample_weight, frame_weight = weight.split([x.shape[1], by_frame.shape[3]], 1)
    from_samples = F.linear(x, sample_weight)
    from_frames = F.linear(by_frame, frame_weight, bias)
    output: Tensor = _AddFrames.apply(from_samples, from_frames)  # type: ignore[no-untyped-call]
    return output


class _AddFrames(torch.autograd.Function):
    """Adds ``(frames, 1, batch, width)`` to ``(frames * hop * batch, width)``, in place.

    Autograd would copy the whole gradient, as it does for any write through a view.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, by_frame: Tensor) -> Tensor:
        """Add each frame's row to all of its samples."""
        frames, _, batch, width = by_frame.shape
        ctx.shape_by_frame = (frames, -1, batch, width)
        ctx.mark_dirty(x)
        x.view(ctx.shape_by_frame).add_(by_frame)
        return x

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        """Pass the gradient on to ``x``, and sum it over each frame's samples."""
        return grad_output, grad_output.reshape(ctx.shape_by_frame).sum(1, keepdim=True)
