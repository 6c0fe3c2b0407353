"""Dropout that draws one random number per mask on a CPU, instead of one per element.

A mask is a window into a *tape*: a long, fixed sequence of Bernoulli draws. The reference
implementation is ``F.dropout``, which other devices use.
"""

import functools
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.fusion import can_fuse
from halfstep.runtime import torch_compat

_TAPE_OFFSETS = 1 << 20
"""How many places of the tape a mask can start at."""

_UNIFORM_TAPE = torch.from_numpy(np.random.default_rng(0).random(1 << 17, np.float32))
"""The tape of compiled code, which cannot make one. It serves any probability."""

Activation = Literal["silu", "gelu"]


class Dropout(nn.Dropout):
    """``nn.Dropout`` with taped masks on a CPU, where drawing masks would be a fifth of a step."""

    def forward(self, input: Tensor) -> Tensor:
        """Zero each element with probability ``p`` in training, and scale the others up."""
        if self.training and 0 < self.p < 1 and input.device.type == "cpu":
            return input * tape_mask(input, self.p)
        return F.dropout(input, self.p, self.training)

    def after_activation(self, activation: Activation, x: Tensor) -> Tensor:
        """Compute ``self(activation(x))``, for a result that one layer alone reads.

        The backward pass overwrites the result's gradient, so no other layer may share that.
        """
        output: Tensor
        is_active = self.training and 0 < self.p < 1
        if is_active and can_fuse(x, self):
            from halfstep.ops.dropout_kernels import ActivationDropout, draw_mask

            output = ActivationDropout.apply(x, draw_mask(self, x.device), activation)  # type: ignore[no-untyped-call]
        elif is_active and x.is_cpu and not torch.compiler.is_compiling():
            output = _ActivationDropout.apply(x, tape_mask(x, self.p), activation)  # type: ignore[no-untyped-call]
        else:
            output = self(getattr(F, activation)(x))
        return output

    def draw_mask(self, ones: Tensor) -> Tensor:
        """Draw a scaled mask in the shape of ``ones``, for a loop that applies it by itself."""
        if ones.is_cpu:
            return tape_mask(ones, self.p)
        return F.dropout(ones.contiguous(), self.p)


def tape_mask(like: Tensor, probability: float) -> Tensor:
    """Draw a dropout mask in the shape of ``like``: a window at a random offset into the tape.

    Its elements are independent, as those of PyTorch's masks are. The offset comes from torch's
    global generator, so seeding, replays and activation checkpointing work as usual. The mask is a
    view: keeping it for the backward pass takes no memory. Compiled code draws a window for each
    row instead.
    """
    if torch.compiler.is_compiling():
        return _mask_by_rows(like, probability)
    size = like.numel()
    next_power_of_two = 1 << (size - 1).bit_length()
    tape_length = _TAPE_OFFSETS + max(_TAPE_OFFSETS, next_power_of_two)
    tape = _tape(probability, tape_length, like.dtype)
    offset = int(torch.randint(_TAPE_OFFSETS, ()))
    return tape[offset : offset + size].view(like.shape)


def _mask_by_rows(like: Tensor, probability: float) -> Tensor:
    """Give each row a window of its own, so that compiled code has one tape for all sizes.

    It rounds where it could compare, since Inductor is very slow to store a mask of booleans.
    """
    windows = _UNIFORM_TAPE.unfold(0, like.shape[-1], 1)
    offsets = torch.randint(len(windows), like.shape[:-1])
    is_kept = (windows[offsets] + (1 - probability)).floor()
    return (is_kept * (1 / (1 - probability))).to(like.dtype)


@functools.lru_cache(maxsize=32)
def _tape(probability: float, length: int, dtype: torch.dtype) -> Tensor:
    """Make Bernoulli draws, scaled by 1 / (1 - probability). A longer tape extends a shorter."""
    is_kept = np.random.default_rng(0).random(length, dtype=np.float32) >= probability
    # A memory limit must not see the tape, or a resumed run would count it at another step.
    with torch.inference_mode(False), torch_compat.without_operator_hooks():
        return torch.from_numpy(is_kept).to(dtype).div_(1 - probability)


class _ActivationDropout(torch.autograd.Function):
    """An activation and dropout. These are a model's widest tensors, so both passes work in place.

    ``output = activation(x) * mask``, and ``grad_x = grad_output * mask * activation'(x)``.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, activation: Activation) -> Tensor:
        """Apply the activation, and then the mask."""
        ctx.save_for_backward(x)
        ctx.mask = mask
        ctx.activation_backward = getattr(torch.ops.aten, f"{activation}_backward")
        output: Tensor = getattr(F, activation)(x).mul_(mask)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        """Return the gradient of ``x``, in the memory of ``grad_output``."""
        [x] = ctx.saved_tensors
        grad_output = grad_output.contiguous().mul_(ctx.mask)
        grad_x = ctx.activation_backward.grad_input(grad_output, x, grad_input=grad_output)
        return grad_x, None, None
