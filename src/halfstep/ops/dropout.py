"""Dropout that draws one random number per mask on a CPU, instead of one per element."""

import functools
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

_OFFSETS = 1 << 20


@functools.lru_cache(maxsize=32)
def _tape(rate: float, length: int, dtype: torch.dtype) -> Tensor:
    """Independent Bernoulli draws, scaled by 1 / (1 - rate). A longer tape extends a shorter."""
    keep = np.random.default_rng(0).random(length, dtype=np.float32) >= rate
    # Out of a memory limit's sight, or a resumed run would count it at another step.
    with torch.inference_mode(False), _disable_current_modes():
        return torch.from_numpy(keep).to(dtype).div_(1 - rate)


def tape_mask(like: Tensor, rate: float) -> Tensor:
    """A dropout mask in the shape of ``like``: a window at a random offset into a fixed tape.

    Its elements are independent, as stock dropout's are. The offset comes from torch's global
    generator, so seeding, replays and activation checkpointing work as usual. The mask is a view:
    keeping it for the backward pass takes no memory.
    """
    size = like.numel()
    tape = _tape(rate, _OFFSETS + max(_OFFSETS, 1 << (size - 1).bit_length()), like.dtype)
    offset = int(torch.randint(_OFFSETS, ()))
    return tape[offset : offset + size].view(like.shape)


class _Activated(torch.autograd.Function):
    """These are a model's widest tensors, so both passes work in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.mask, ctx.derivative = mask, getattr(torch.ops.aten, f"{activation}_backward")
        out: Tensor = getattr(F, activation)(x).mul_(mask)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.contiguous().mul_(ctx.mask)
        return ctx.derivative.grad_input(grad, *ctx.saved_tensors, grad_input=grad), None, None


class Dropout(nn.Dropout):
    """``nn.Dropout`` with taped masks on a CPU, where drawing them is a fifth of a stock step."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and 0 < self.p < 1 and input.device.type == "cpu":
            return input * tape_mask(input, self.p)
        return F.dropout(input, self.p, self.training)

    def after(self, activation: Literal["silu", "gelu"], x: Tensor) -> Tensor:
        """``self(activation(x))``, for a result that one layer alone reads."""
        if self.training and 0 < self.p < 1 and x.is_cpu:
            out: Tensor = _Activated.apply(x, tape_mask(x, self.p), activation)  # type: ignore[no-untyped-call]
        else:
            out = self(getattr(F, activation)(x))
        return out

    def mask(self, ones: Tensor) -> Tensor:
        """The mask alone, for a loop that applies it by itself."""
        return tape_mask(ones, self.p) if ones.is_cpu else F.dropout(ones.contiguous(), self.p)
