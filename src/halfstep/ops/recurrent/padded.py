"""LSTM and GRU layers on padded ``(time, rows, ...)`` tensors, for a pass in fixed shapes.

The lengths are a tensor on the device, and nothing here waits for it, so a CUDA graph can hold
these layers. A row's outputs past its length are zero and pass no gradient back. A length may be 0.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.fusion import can_launch
from halfstep.ops.recurrent.cells import StateNoise
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import PackedSteps
from halfstep.runtime.autocast import to_autocast_dtype
from halfstep.runtime.patching import is_intercepted
from halfstep.runtime.trees import widen


def run_rnn(module: nn.RNNBase, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Run an ``nn.LSTM`` or ``nn.GRU``: ``(time, rows, inputs)`` to ``(time, rows, outputs)``.

    Without ``lengths (rows,)``, every row has all steps.
    """
    if not module.bidirectional and not can_launch(x, module):
        return _zero_padding(module(x)[0], lengths)  # the padding follows all that counts
    if is_intercepted(module):  # it may be pinned to fp32, but cannot take the lengths
        with torch.autocast(x.device.type, enabled=False):
            return _run_layers(module, widen(x), lengths)
    return _run_layers(module, x, lengths)


def _run_layers(module: nn.RNNBase, x: Tensor, lengths: Tensor | None) -> Tensor:
    x = x.contiguous()  # or the bias would be added by a kernel of its own
    suffixes = ["", "_reverse"] if module.bidirectional else [""]
    for layer in range(module.num_layers):
        directions = [Weights.of(module, f"_l{layer}{suffix}") for suffix in suffixes]
        input_weight = _concatenate([weights.input_weight for weights in directions])
        input_bias = _concatenate([weights.input_bias for weights in directions])
        x = _unroll(directions, F.linear(x, input_weight, input_bias), lengths, noise=None)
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
    return _unroll([weights], projected, lengths, noise)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    """Join the directions' parameters. One is not copied, so it can be a half-precision copy."""
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _unroll(
    directions: Sequence[Weights],
    projected: Tensor,
    lengths: Tensor | None,
    noise: StateNoise | None,
) -> Tensor:
    """Map ``(time, rows, directions * gates * width)`` to ``(time, rows, directions * width)``."""
    if not can_launch(projected):
        return _unroll_without_triton(directions, projected, lengths, noise)
    from halfstep.ops.recurrent.loop import Recurrence

    weight = _concatenate([weights.hidden_weight for weights in directions])
    projected, weight = to_autocast_dtype(projected, weight)
    biases = [weights.hidden_bias for weights in directions if weights.hidden_bias is not None]
    with torch.autocast(projected.device.type, enabled=False):
        hidden: Tensor = Recurrence.apply(  # type: ignore[no-untyped-call]
            torch.unflatten(projected.contiguous(), 2, (len(directions), -1)),
            torch.unflatten(weight.contiguous(), 0, (len(directions), -1)),
            _concatenate(biases).view(len(directions), -1) if biases else None,
            None if lengths is None else lengths.contiguous(),
            noise.mask.contiguous() if noise else None,
            noise is not None and noise.is_zoneout,
        )
    return hidden.flatten(2)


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
        noise = replace(noise, mask=noise.mask.reshape(time * rows, -1))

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
