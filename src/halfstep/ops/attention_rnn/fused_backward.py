"""The backward pass of ``fused``: a loop back through the steps, and then the sums over them."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from halfstep.ops.attention_rnn import backward_kernels
from halfstep.ops.attention_rnn.launches import Inputs, Launches, Saved, block_for
from halfstep.ops.attention_rnn.operands import Attended
from halfstep.runtime.cuda import kernels


def gradients_of_inputs(grad_outputs: Attended, saved: Saved, sizes: Launches) -> Inputs:
    """Backpropagate through time, from contiguous gradients of ``(time, rows, ...)``."""
    by_step = _run_backward(grad_outputs, saved, sizes)
    return _sum_over_steps(by_step, saved, sizes)


class _StepGradients(NamedTuple):
    """What the backward loop leaves of each step: ``(time, rows, ...)``."""

    gates: Tensor
    queries: Tensor
    scores: Tensor
    contexts: Tensor


def _run_backward(grad_outputs: Attended, saved: Saved, sizes: Launches) -> _StepGradients:
    """Go back through all steps."""
    rows = sizes.rows
    parts = sizes.scores_grid[1]
    splits = sizes.tiling.splits
    gradients = _StepGradients(
        gates=torch.empty_like(saved.gates),
        queries=saved.gates.new_empty(sizes.time, rows, sizes.width),
        scores=saved.keys.new_empty(sizes.time, rows, sizes.symbols),
        contexts=saved.gates.new_empty(sizes.time, rows, sizes.memory),
    )
    # What a step hands to the one before it, and so nothing at first.
    grad_state = saved.states.new_zeros(splits, rows, sizes.memory + sizes.hidden)
    grad_carried = saved.keys.new_zeros(rows, 2, sizes.hidden)
    grad_cumulative = saved.keys.new_zeros(rows, 2, sizes.symbols)
    grad_by_tap = saved.keys.new_zeros(rows, 2, sizes.taps, sizes.symbols)
    # What a kernel hands to the next. The parts of blocks past a text's end stay zero.
    grad_weights = saved.keys.new_empty(rows, sizes.symbols)
    grad_query_parts = saved.keys.new_zeros(rows, parts, sizes.width)

    split_gates = gradients.gates.view(sizes.time, rows, splits, -1).transpose(1, 2).unbind()
    split_weight = saved.state_weight.view(splits, -1, sizes.memory + sizes.hidden)
    scoring_operands = saved.scoring_operands
    context_grid = (rows, cdiv(sizes.symbols, sizes.tiling.gather_symbols))
    memory_block = block_for(sizes.memory)
    tap_block = block_for(sizes.taps)

    for step in reversed(range(sizes.time)):
        kernels.launch(
            backward_kernels.attention_context_backward,
            context_grid,
            grad_outputs.contexts,
            grad_outputs.weights,
            grad_state,
            grad_by_tap,
            saved.values,
            saved.attended_lengths,
            grad_cumulative,
            gradients.contexts,
            grad_weights,
            step,
            sizes.symbols,
            HIDDEN=sizes.hidden,
            MEMORY=sizes.memory,
            TAPS=sizes.taps,
            SPLITS=splits,
            SYMBOL_BLOCK=sizes.tiling.gather_symbols,
            MEMORY_BLOCK=memory_block,
            TAP_BLOCK=tap_block,
            num_warps=sizes.tiling.gather_warps,
        )
        kernels.launch(
            backward_kernels.attention_scores_backward,
            sizes.scores_grid,
            grad_weights,
            saved.scores,
            saved.queries,
            *scoring_operands,
            saved.scored_lengths,
            gradients.scores,
            grad_query_parts,
            grad_by_tap,
            step,
            sizes.symbols,
            ROW_BLOCK=256,
            **sizes.scores,
        )
        kernels.launch(
            backward_kernels.attention_cell_backward,
            sizes.cell_grid,
            grad_outputs.hidden,
            grad_state,
            grad_query_parts,
            saved.masks,
            saved.query_weight,
            saved.gates,
            saved.carried,
            grad_carried,
            gradients.queries,
            gradients.gates,
            step,
            rows,
            parts,
            SPLITS=splits,
            PART_BLOCK=4,
            **sizes.cell,
        )
        torch.bmm(split_gates[step], split_weight, out=grad_state)
    return gradients


def _sum_over_steps(by_step: _StepGradients, saved: Saved, sizes: Launches) -> Inputs:
    """Compute each input's gradient, once the loop is over. All sums are in fp32."""
    turns = sizes.tiling.sum_turns
    symbol_block = sizes.tiling.sum_symbols
    width_block = min(block_for(sizes.width), sizes.tiling.sum_columns)
    grid = (turns * sizes.rows, cdiv(sizes.symbols, symbol_block), cdiv(sizes.width, width_block))
    parts = grid[0] * grid[1]
    grad_keys = saved.keys.new_zeros(turns, *saved.keys.shape)
    grad_location_kernel = saved.keys.new_zeros(parts, *saved.location_kernel.shape)
    grad_score_weight = saved.keys.new_zeros(parts, sizes.width)
    kernels.launch(
        backward_kernels.attention_sums_backward,
        grid,
        by_step.scores,
        saved.queries,
        *saved.scoring_operands,
        grad_keys,
        grad_location_kernel,
        grad_score_weight,
        sizes.time,
        sizes.rows,
        sizes.symbols,
        WIDTH=sizes.width,
        TAPS=sizes.taps,
        PRECISION=sizes.precision,
        SYMBOL_BLOCK=symbol_block,
        WIDTH_BLOCK=width_block,
        TAP_BLOCK=block_for(sizes.taps),
    )
    hidden = saved.states[1:, :, sizes.memory :].flatten(0, 1)
    weights = saved.weights[1:].to(saved.values.dtype)
    return Inputs(
        projected=by_step.gates,
        state_weight=by_step.gates.flatten(0, 1).T @ saved.states[:-1].flatten(0, 1),
        query_weight=by_step.queries.flatten(0, 1).T @ hidden,
        keys=grad_keys.sum(0),
        values=weights.permute(1, 2, 0) @ by_step.contexts.transpose(0, 1),
        location_kernel=grad_location_kernel.sum(0),
        score_weight=grad_score_weight.sum(0),
    )
