"""LSTM and GRU layers on padded ``(time, rows, ...)`` tensors, for a pass in fixed shapes.

The lengths are a tensor on the device, and nothing here waits for it, so a CUDA graph can hold
these layers. A row's outputs past its length are zero and pass no gradient back. A length may be 0.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from halfstep.ops.recurrent.cells import StateNoise
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import PackedSteps


def run_rnn(module: nn.RNNBase, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Run an ``nn.LSTM`` or ``nn.GRU``: ``(time, rows, inputs)`` to ``(time, rows, outputs)``.

    Without ``lengths (rows,)``, every row has all steps.
    """
    suffixes = ["", "_reverse"] if module.bidirectional else [""]
    for layer in range(module.num_layers):
        directions = [Weights.of(module, f"_l{layer}{suffix}") for suffix in suffixes]
        projected = torch.cat([weights.project(x) for weights in directions], 2)
        x = _unroll_without_triton(directions, projected, lengths, noise=None)
    return x


def unroll(
    weights: Weights,
    projected: Tensor,
    lengths: Tensor | None = None,
    noise: StateNoise | None = None,
) -> Tensor:
    """Compute the hidden states, ``(time, rows, width)``, from the result of ``weights.project``.

    An LSTM may have ``noise``, whose mask is ``(time, rows, width)`` here.
    """
    return _unroll_without_triton([weights], projected, lengths, noise)


def _unroll_without_triton(
    directions: Sequence[Weights],
    projected: Tensor,
    lengths: Tensor | None,
    noise: StateNoise | None,
) -> Tensor:
    """Run the loop of ``layer`` to the last step in all rows, which takes no host index."""
    time, rows, _ = projected.shape
    steps = PackedSteps([time] * rows, projected.device)
    if noise:
        noise = replace(noise, mask=noise.mask.flatten(0, 1))

    def run(weights: Weights, from_input: Tensor) -> Tensor:
        return weights.unroll(from_input.flatten(0, 1), steps, noise).view(time, rows, -1)

    from_input = projected.chunk(len(directions), 2)
    hidden = run(directions[0], from_input[0])
    if len(directions) == 2:
        backwards = run(directions[1], _reverse(from_input[1], lengths))
        hidden = torch.cat([hidden, _reverse(backwards, lengths)], 2)
    return _zero_padding(hidden, lengths)


def _reverse(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Reverse each row of ``(time, rows, width)`` within its length. The padding stays behind."""
    if lengths is None:
        return x.flip(0)
    step = torch.arange(len(x), device=x.device)[:, None]
    mirrored = torch.where(step < lengths, lengths - 1 - step, step)
    return x.gather(0, mirrored[..., None].expand_as(x))


def _zero_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return x
    is_padding = torch.arange(len(x), device=x.device)[:, None] >= lengths
    return x.masked_fill(is_padding[..., None], 0)
