"""Dropout and activations inside Triton kernels, and the kernel that fuses just these two.

A mask is never stored. It is a hash of each element's index and of a seed, which torch's generator
draws on the device, so seeding, CUDA graphs and activation checkpointing work as usual.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from halfstep.runtime.cuda import kernels

_BLOCK = 2048
_SEED_LIMIT = (1 << 63) - 1


class Mask(NamedTuple):
    """What a kernel makes a dropout mask from."""

    seed: Tensor
    probability: float


def draw_mask(dropout: nn.Dropout | None, device: torch.device) -> Mask:
    """Draw a module's next mask. One that drops nothing takes nothing from the generator."""
    if dropout is None or not dropout.training or dropout.p == 0:
        return Mask(torch.empty((), dtype=torch.int64, device=device), 0.0)
    return Mask(torch.randint(_SEED_LIMIT, (), device=device), float(dropout.p))


@triton.jit
def mask_at(indices, seed, probability):
    """Give the mask for the elements with these indices: 0 or ``1 / (1 - probability)``.

    The hash is the two rounds that end MurmurHash3, with half of the seed before each. Philox takes
    eight times the instructions, which is longer than a kernel waits for its memory.
    """
    key = tl.load(seed)
    bits = indices.to(tl.uint32) * 0x9E3779B1 + key.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13) ^ (key >> 32).to(tl.uint32)) * 0xC2B2AE35
    fraction = tl.cast(probability, tl.float32)
    threshold = (fraction * 4294967296.0).to(tl.uint32)
    return tl.where(bits >= threshold, tl.where(fraction < 1, 1.0 / (1.0 - fraction), 0.0), 0.0)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """Return "silu" or "gelu" of ``x``, and its slope."""
    if ACTIVATION == "silu":
        # The sigmoid, in half the instructions that ``exp`` and a division take.
        root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
        gate = root * root
        gate_slope = gate * (1.0 - gate)
    else:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # the normal distribution
        gate_slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return x * gate, gate + x * gate_slope


class ActivationDropout(torch.autograd.Function):
    """``dropout(activation(x))``, in one kernel each way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask, activation: str) -> Tensor:
        """Transform a tensor of any shape."""
        x = x.contiguous()
        ctx.save_for_backward(x, mask.seed)
        ctx.probability = mask.probability
        ctx.activation = activation
        return _launch(x, None, mask, activation)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        """Return the gradient of ``x``."""
        x, seed = ctx.saved_tensors
        mask = Mask(seed, ctx.probability)
        return _launch(x, grad_output.contiguous(), mask, ctx.activation), None, None


def _launch(x: Tensor, grad_output: Tensor | None, mask: Mask, activation: str) -> Tensor:
    result = torch.empty_like(x)
    grid = (triton.cdiv(x.numel(), _BLOCK),)
    arguments = (x, grad_output, result, *mask, x.numel())
    kernels.launch(activation_dropout, grid, *arguments, ACTIVATION=activation, BLOCK=_BLOCK)
    return result


@triton.jit
def activation_dropout(
    x, grad_output, result, seed, probability, size, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
):
    """Write the output or, given its gradient, that of ``x``."""
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_inside = indices < size
    value, slope = activate(tl.load(x + indices, is_inside, 0.0).to(tl.float32), ACTIVATION)
    if grad_output is not None:
        value = slope * tl.load(grad_output + indices, is_inside, 0.0).to(tl.float32)
    tl.store(result + indices, value * mask_at(indices, seed, probability), is_inside)
