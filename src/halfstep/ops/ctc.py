"""The CTC loss: PyTorch's kernel, which is the reference, or those of ``ctc_kernels``."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.dtypes import at_least_fp32
from halfstep.ops.lengths import Lengths, lengths_on
from halfstep.runtime.cuda.kernels import TRITON
from halfstep.runtime.cuda.transfer import send


def ctc_losses(
    log_probs: Tensor, frames: Lengths, labels: Tensor, counts: Lengths, blank: int = 0
) -> Tensor:
    """Compute each utterance's negative log-likelihood, which is infinite if it cannot align.

    ``log_probs`` is a log-softmax's result, ``(batch, time, classes)``, with ``frames`` real frames
    in each row. ``labels`` is ``(batch, units)`` with ``counts`` real units. The result is
    ``(batch,)``. A padding row, with no frames and no units, has a loss and a gradient of 0.

    The reference waits for the device, so only the Triton kernels can be part of a CUDA graph.
    """
    batch, _, classes = log_probs.shape
    if not len(frames) == len(labels) == len(counts) == batch:
        raise ValueError(f"CTC needs a length, labels and their count for each of {batch} rows.")
    if not 0 <= blank < classes:
        raise ValueError(f"CTC's blank is {blank}, which is not one of the {classes} classes.")
    if log_probs.dtype == torch.float64 or not TRITON.is_on:
        return _reference_losses(log_probs, frames, labels, counts, blank)

    from halfstep.ops import ctc_kernels

    device = log_probs.device
    return ctc_kernels.ctc_losses(
        log_probs,
        frames=lengths_on(device, frames),
        labels=send(labels, device).contiguous(),
        counts=lengths_on(device, counts),
        blank=blank,
    )


def _reference_losses(
    log_probs: Tensor, frames: Lengths, labels: Tensor, counts: Lengths, blank: int
) -> Tensor:
    device = log_probs.device
    # Apple's GPU may have no CTC, and CUDA's backward pass is not deterministic.
    if device.type == "mps" or torch.are_deterministic_algorithms_enabled():
        log_probs = log_probs.cpu()
    losses = F.ctc_loss(
        log_probs.transpose(0, 1).to(at_least_fp32(log_probs.dtype)),
        labels.to(log_probs.device),
        input_lengths=torch.as_tensor(frames).cpu(),
        target_lengths=torch.as_tensor(counts).cpu(),
        blank=blank,
        reduction="none",
    )
    return losses.to(device)
