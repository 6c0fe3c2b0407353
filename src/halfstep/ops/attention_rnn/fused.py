"""The attention's recurrence in Triton kernels. It computes what ``packed`` does, on padded steps.

A step is one cuBLAS matmul and three kernels in either direction. It is too small to keep a GPU
busy, so its time is the number of its kernels and of the loads that each has to wait for in turn.

The matmul reads the last context and hidden state side by side, and gives four gates. A GRU's are
``r``, ``z``, and the two halves of its candidate, which the reset gate comes between.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from halfstep.ops import fusion
from halfstep.ops.attention_rnn import backward_kernels, forward_kernels
from halfstep.ops.attention_rnn.operands import Attended, Operands, Settings
from halfstep.ops.recurrent.lstm import LSTM
from halfstep.runtime.cuda import kernels

_LEAST_BLOCK = 16
"""The least size of each dimension of a matmul in a kernel."""


class Tiling(NamedTuple):
    """How a step is divided among programs."""

    cell_weights: int = 8192
    """The elements of the query's weight that a program of the cell multiplies by."""
    cell_warps: int = 8
    symbols: int = 64
    """Of a program that scores, forwards or backwards."""
    score_columns: int = 64
    score_warps: int = 4
    context_symbols: int = 256
    context_columns: int = 64
    context_warps: int = 8
    gather_symbols: int = 16
    """Of a program that goes back through the context."""
    gather_warps: int = 4
    splits: int = 4
    """The backward matmul has few outputs and a long sum, so that sum is split to fill the GPU."""
    sum_columns: int = 64
    sum_turns: int = 4
    """The programs that share a row's steps after the loop."""
    overlaps: bool = False


TILING = Tiling()
TILING_WITHOUT_TENSOR_CORES = Tiling(
    cell_weights=4096, symbols=16, score_columns=32, sum_columns=32
)
"""A plain matmul holds far more of its operands in each thread's registers."""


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


class _Inputs(NamedTuple):
    """The tensors that get gradients. The keys and the last two are in fp32."""

    projected: Tensor
    """``(time, rows, 4 * hidden)``"""
    state_weight: Tensor
    """``(4 * hidden, memory + hidden)``"""
    query_weight: Tensor
    """``(width, hidden)``"""
    keys: Tensor
    """``(rows, symbols, width)``"""
    values: Tensor
    """``(rows, symbols, memory)``"""
    location_kernel: Tensor
    """``(2, taps, width)``"""
    score_weight: Tensor
    """``(width,)``"""


class _Saved(NamedTuple):
    """What both passes use. A tensor of ``time + 1`` steps begins with the zeros before step 0."""

    state_weight: Tensor
    query_weight: Tensor
    keys: Tensor
    values: Tensor
    location_kernel: Tensor
    score_weight: Tensor
    masks: Tensor | None
    """``(time * rows, hidden)``: an LSTM's dropout."""
    attended_lengths: Tensor
    """``(rows,)``: the symbols that get a weight."""
    scored_lengths: Tensor
    """``(rows,)``: those of them that get a score. The others' is zero."""
    gates: Tensor
    """``(time, rows, 4 * hidden)``, before their activations, in the run's precision."""
    states: Tensor
    """``(time + 1, rows, memory + hidden)``: what the matmul reads, in the run's precision."""
    carried: Tensor
    """``(time + 1, rows, hidden)``: an LSTM's cell state, or a GRU's hidden state."""
    queries: Tensor
    """``(time, rows, width)``"""
    scores: Tensor
    """``(time, rows, symbols)``: what the softmax reads."""
    weights: Tensor
    """``(time + 1, rows, symbols)``"""
    cumulative: Tensor
    """The same for the sums of the weights so far."""


class _FusedAttentionRnn(torch.autograd.Function):
    """Connects the two loops to autograd."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map the ``_Inputs`` to the fields of ``Attended``, each ``(time, rows, ...)``."""
        inputs = _Inputs(*tensors)
        saved = _allocate(inputs, settings)
        ctx.launches = _Launches(saved, settings)
        _run_forward(inputs.projected, saved, ctx.launches)
        ctx.save_for_backward(*saved)
        memory = inputs.values.shape[2]
        return saved.states[1:, :, memory:], saved.states[1:, :, :memory], saved.weights[1:]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate through time, to all of the ``_Inputs``."""
        saved = _Saved(*ctx.saved_tensors)
        contiguous = Attended(*(gradient.contiguous() for gradient in grad_outputs))
        by_step = _run_backward(contiguous, saved, ctx.launches)
        return None, *_sum_over_steps(by_step, saved, ctx.launches)


def _allocate(inputs: _Inputs, settings: Settings) -> _Saved:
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
    return _Saved(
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


def _block(size: int) -> int:
    block: int = max(next_power_of_2(size), _LEAST_BLOCK)
    return block


class _Launches:
    """The sizes, and the grids and constants that a kernel and its backward kernel share."""

    def __init__(self, saved: _Saved, settings: Settings) -> None:
        self.time, self.rows, self.width = saved.queries.shape
        _, self.symbols, self.memory = saved.values.shape
        self.hidden = saved.carried.shape[2]
        self.taps = saved.location_kernel.shape[1]
        has_tensor_cores = fusion.has_tensor_cores(saved.gates)
        # TF32 holds both half precisions' numbers exactly.
        self.precision = "tf32" if has_tensor_cores else "ieee"
        self.tiling = TILING if has_tensor_cores else TILING_WITHOUT_TENSOR_CORES

        self.overlap: dict[str, Any] = {"OVERLAPS": self.tiling.overlaps}
        if self.tiling.overlaps:
            self.overlap["launch_pdl"] = True

        width_block = _block(self.width)
        unit_block = min(_block(self.tiling.cell_weights // width_block), _block(self.hidden), 64)
        self.cell_grid = (cdiv(self.rows, _LEAST_BLOCK), cdiv(self.hidden, unit_block))
        self.cell: dict[str, Any] = {
            "HIDDEN": self.hidden,
            "MEMORY": self.memory,
            "WIDTH": self.width,
            "IS_LSTM": settings.cell_type is LSTM,
            "PRECISION": self.precision,
            "ROW_BLOCK": _LEAST_BLOCK,
            "UNIT_BLOCK": unit_block,
            "WIDTH_BLOCK": width_block,
            "num_warps": self.tiling.cell_warps,
            **self.overlap,
        }
        self.scores_grid = (self.rows, cdiv(self.symbols, self.tiling.symbols))
        self.scores: dict[str, Any] = {
            "WIDTH": self.width,
            "TAPS": self.taps,
            "SIGMOID": settings.sigmoid,
            "PRECISION": self.precision,
            "SYMBOL_BLOCK": self.tiling.symbols,
            "WIDTH_BLOCK": min(width_block, self.tiling.score_columns),
            "TAP_BLOCK": _block(self.taps),
            "num_warps": self.tiling.score_warps,
            **self.overlap,
        }


def _scoring_operands(saved: _Saved) -> tuple[Tensor, ...]:
    """List what each kernel that makes the activations reads, in the order of its parameters."""
    return (
        saved.keys,
        saved.weights,
        saved.cumulative,
        saved.location_kernel,
        saved.score_weight,
        saved.attended_lengths,
    )


def _run_forward(projected: Tensor, saved: _Saved, sizes: _Launches) -> None:
    """Fill the tensors of ``saved``, step by step."""
    parts = sizes.cell_grid[1]
    from_state = torch.empty_like(projected[0])
    query_parts = saved.keys.new_empty(sizes.rows, parts, sizes.width)
    transposed_weight = saved.state_weight.T
    scoring_operands = _scoring_operands(saved)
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
            **sizes.overlap,
        )


class _StepGradients(NamedTuple):
    """What the backward loop leaves of each step: ``(time, rows, ...)``."""

    gates: Tensor
    queries: Tensor
    scores: Tensor
    contexts: Tensor


def _run_backward(grad_outputs: Attended, saved: _Saved, sizes: _Launches) -> _StepGradients:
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
    scoring_operands = _scoring_operands(saved)
    context_grid = (rows, cdiv(sizes.symbols, sizes.tiling.gather_symbols))
    memory_block = _block(sizes.memory)
    tap_block = _block(sizes.taps)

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
            **sizes.overlap,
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


def _sum_over_steps(by_step: _StepGradients, saved: _Saved, sizes: _Launches) -> _Inputs:
    """Compute each input's gradient, once the loop is over. All sums are in fp32."""
    turns = sizes.tiling.sum_turns
    width_block = min(_block(sizes.width), sizes.tiling.sum_columns)
    grid = (turns * sizes.rows, cdiv(sizes.symbols, 32), cdiv(sizes.width, width_block))
    parts = grid[0] * grid[1]
    grad_keys = saved.keys.new_zeros(turns, *saved.keys.shape)
    grad_location_kernel = saved.keys.new_zeros(parts, *saved.location_kernel.shape)
    grad_score_weight = saved.keys.new_zeros(parts, sizes.width)
    kernels.launch(
        backward_kernels.attention_sums_backward,
        grid,
        by_step.scores,
        saved.queries,
        *_scoring_operands(saved),
        grad_keys,
        grad_location_kernel,
        grad_score_weight,
        sizes.time,
        sizes.rows,
        sizes.symbols,
        WIDTH=sizes.width,
        TAPS=sizes.taps,
        PRECISION=sizes.precision,
        SYMBOL_BLOCK=32,
        WIDTH_BLOCK=width_block,
        TAP_BLOCK=_block(sizes.taps),
    )
    hidden = saved.states[1:, :, sizes.memory :].flatten(0, 1)
    weights = saved.weights[1:].to(saved.values.dtype)
    return _Inputs(
        projected=by_step.gates,
        state_weight=by_step.gates.flatten(0, 1).T @ saved.states[:-1].flatten(0, 1),
        query_weight=by_step.queries.flatten(0, 1).T @ hidden,
        keys=grad_keys.sum(0),
        values=weights.permute(1, 2, 0) @ by_step.contexts.transpose(0, 1),
        location_kernel=grad_location_kernel.sum(0),
        score_weight=grad_score_weight.sum(0),
    )
