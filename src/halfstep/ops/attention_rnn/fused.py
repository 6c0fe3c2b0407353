"""The attention's recurrence in Triton kernels. It computes what ``packed`` does, on padded steps.

A step is one cuBLAS matmul and three kernels in either direction. It is too small to keep a GPU
busy, so its time is the number of its kernels and of the loads that each has to wait for in turn.

The matmul reads the last context and hidden state side by side, and gives four gates. A GRU's are
``r``, ``z``, and the two halves of its candidate, which the reset gate comes between.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from halfstep.ops.attention_rnn import forward_kernels
from halfstep.ops.attention_rnn.fused_backward import gradients_of_inputs
from halfstep.ops.attention_rnn.launches import Inputs, Launches, Saved
from halfstep.ops.attention_rnn.operands import Attended, Operands, Settings
from halfstep.ops.recurrent.lstm import LSTM
from halfstep.runtime.cuda import kernels


def attend(operands: Operands, settings: Settings) -> Attended:
    """Run the recurrence on steps that all have all rows. Call it with autocast off."""
    assert settings.noise is None or not settings.noise.is_zoneout
    steps = settings.steps
    projected, state_weight = _four_gates(operands, is_lstm=settings.cell_type is LSTM)
    results = _FusedAttentionRnn.apply(  # type: ignore[no-untyped-call]
        settings,
        projected.contiguous().view(steps.time, steps.batch, -1),
        state_weight,
        operands.query_weight.contiguous(),
        operands.keys.contiguous(),
        operands.values.to(projected.dtype).contiguous(),
        operands.location_kernel.permute(1, 2, 0).contiguous(),
        operands.score_weight.contiguous(),
    )
    return Attended(*(result.flatten(0, 1) for result in results))


def _four_gates(operands: Operands, is_lstm: bool) -> tuple[Tensor, Tensor]:
    """Give the four gates' inputs with all biases, and their weight on the context and the cell."""
    if is_lstm:
        return operands.projected, torch.cat([operands.context_weight, operands.hidden_weight], 1)
    assert operands.hidden_bias is not None
    hidden = operands.hidden_weight.shape[1]

    def with_empty_third_gate(x: Tensor) -> Tensor:
        reset_and_update, candidate = x.split([2 * hidden, hidden])
        return torch.cat([reset_and_update, torch.zeros_like(candidate), candidate])

    bias = with_empty_third_gate(operands.hidden_bias).to(operands.projected.dtype)
    context_weight = F.pad(operands.context_weight, (0, 0, 0, hidden))
    state_weight = torch.cat([context_weight, with_empty_third_gate(operands.hidden_weight)], 1)
    return F.pad(operands.projected, (0, hidden)) + bias, state_weight


class _FusedAttentionRnn(torch.autograd.Function):
    """Connects the two loops to autograd."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map the ``Inputs`` to the fields of ``Attended``, each ``(time, rows, ...)``."""
        inputs = Inputs(*tensors)
        saved = _allocate(inputs, settings)
        ctx.launches = Launches(saved, settings)
        _run_forward(inputs.projected, saved, ctx.launches)
        ctx.save_for_backward(*saved)
        memory = inputs.values.shape[2]
        return saved.states[1:, :, memory:], saved.states[1:, :, :memory], saved.weights[1:]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate through time, to all of the ``Inputs``."""
        saved = Saved(*ctx.saved_tensors)
        contiguous = Attended(*(gradient.contiguous() for gradient in grad_outputs))
        return None, *gradients_of_inputs(contiguous, saved, ctx.launches)


def _allocate(inputs: Inputs, settings: Settings) -> Saved:
    projected = inputs.projected
    keys = inputs.keys
    time = len(projected)
    rows, symbols, width = keys.shape

    lengths = (~settings.is_padding).sum(1, dtype=torch.int32)
    attended_lengths = lengths
    if settings.padding != "masked":
        attended_lengths = lengths.amax().repeat(rows)

    states = projected.new_empty(time + 1, rows, inputs.state_weight.shape[1])
    states[0].zero_()
    carried = keys.new_empty(time + 1, rows, inputs.query_weight.shape[1])
    carried[0].zero_()
    return Saved(
        *inputs[1:],
        masks=settings.noise.mask.contiguous() if settings.noise else None,
        attended_lengths=attended_lengths,
        scored_lengths=lengths if settings.padding == "zero" else attended_lengths,
        gates=torch.empty_like(projected),
        states=states,
        carried=carried,
        queries=keys.new_empty(time, rows, width),
        scores=keys.new_empty(time, rows, symbols),
        weights=keys.new_zeros(time + 1, rows, symbols),
        cumulative=keys.new_zeros(time + 1, rows, symbols),
    )


def _run_forward(projected: Tensor, saved: Saved, sizes: Launches) -> None:
    """Fill the tensors of ``saved``, step by step."""
    parts = sizes.cell_grid[1]
    from_state = torch.empty_like(projected[0])
    query_parts = saved.keys.new_empty(sizes.rows, parts, sizes.width)
    transposed_weight = saved.state_weight.T
    scoring_operands = saved.scoring_operands
    context_grid = (sizes.rows, cdiv(sizes.memory, sizes.tiling.context_columns) + 1)
    part_block = next_power_of_2(parts)

    for step, state in enumerate(saved.states[:-1].unbind()):
        torch.mm(state, transposed_weight, out=from_state)
        kernels.launch(
            forward_kernels.attention_cell_forward,
            sizes.cell_grid,
            projected,
            from_state,
            saved.masks,
            saved.query_weight,
            saved.gates,
            saved.carried,
            saved.states,
            query_parts,
            step,
            sizes.rows,
            **sizes.cell,
        )
        kernels.launch(
            forward_kernels.attention_scores_forward,
            sizes.scores_grid,
            query_parts,
            *scoring_operands,
            saved.scored_lengths,
            saved.queries,
            saved.scores,
            step,
            sizes.symbols,
            PARTS=parts,
            PART_BLOCK=part_block,
            **sizes.scores,
        )
        kernels.launch(
            forward_kernels.attention_context_forward,
            context_grid,
            saved.scores,
            saved.values,
            saved.attended_lengths,
            saved.states,
            saved.weights,
            saved.cumulative,
            step,
            sizes.symbols,
            HIDDEN=sizes.hidden,
            MEMORY=sizes.memory,
            SYMBOL_BLOCK=sizes.tiling.context_symbols,
            MEMORY_BLOCK=sizes.tiling.context_columns,
            num_warps=sizes.tiling.context_warps,
        )
