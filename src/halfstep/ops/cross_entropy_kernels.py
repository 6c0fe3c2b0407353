"""Cross-entropy in one Triton kernel each way, with no copy of the logits in fp32.

A row with a negative target is not read. The reference implementation is in ``cross_entropy``.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.runtime.cuda import kernels

_TILE = {"BLOCK": 4096, "num_warps": 8}


class CrossEntropy(torch.autograd.Function):
    """Each row's loss."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        """Map ``logits (rows, classes)`` and ``targets (rows,)`` to ``(rows,)``."""
        logits = logits.contiguous()
        targets = targets.contiguous()
        rows, classes = logits.shape
        losses = logits.new_empty(rows, dtype=torch.float32)
        log_sums = torch.empty_like(losses)
        kernels.launch(row_losses, (rows,), logits, targets, losses, log_sums, classes, **_TILE)
        ctx.save_for_backward(logits, targets, log_sums)
        return losses

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor, None]:
        """Return the gradient of the logits."""
        logits, targets, log_sums = ctx.saved_tensors
        rows, classes = logits.shape
        gradient = torch.empty_like(logits)
        grid = (rows, triton.cdiv(classes, _TILE["BLOCK"]))
        tensors = (logits, targets, log_sums, grad_losses.contiguous(), gradient)
        kernels.launch(logit_gradient, grid, *tensors, classes, **_TILE)
        return gradient, None


@triton.jit
def row_losses(logits, targets, losses, log_sums, classes, BLOCK: tl.constexpr):
    """Write one row's loss, and the logarithm of its softmax's denominator."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * classes
    target = tl.load(targets + row)
    if target < 0:
        tl.store(losses + row, 0.0)
        tl.store(log_sums + row, 0.0)
        return

    largest = tl.full([], float("-inf"), tl.float32)
    total = tl.zeros([], tl.float32)
    for first in range(0, classes, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < classes, float("-inf")).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
        largest = new_largest
    log_sum = largest + tl.log(total)
    tl.store(log_sums + row, log_sum)
    tl.store(losses + row, log_sum - tl.load(logits + target).to(tl.float32))


@triton.jit
def logit_gradient(logits, targets, log_sums, grad_losses, gradient, classes, BLOCK: tl.constexpr):
    """Write one block of one row's gradient."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = row.to(tl.int64) * classes + columns
    target = tl.load(targets + row)
    is_inside = columns < classes
    values = tl.load(logits + at, is_inside & (target >= 0), float("-inf")).to(tl.float32)
    probabilities = tl.exp(values - tl.load(log_sums + row))
    errors = probabilities - tl.where(columns == target, 1.0, 0.0)
    tl.store(gradient + at, errors * tl.load(grad_losses + row), is_inside)
