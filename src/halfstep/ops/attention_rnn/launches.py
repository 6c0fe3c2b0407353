"""The tensors that the attention's kernels work on, and how each step is divided among programs."""

from typing import Any, NamedTuple

from torch import Tensor
from triton import cdiv, next_power_of_2

from halfstep.ops import fusion
from halfstep.ops.attention_rnn.operands import Settings
from halfstep.ops.recurrent.lstm import LSTM

_LEAST_BLOCK = 16
"""The least size of each dimension of a matmul in a kernel."""


class Tiling(NamedTuple):
    """How a step is divided among programs."""

    cell_weights: int = 8192
    """The elements of the query's weight that a program of the cell multiplies by."""
    cell_warps: int = 8
    symbols: int = 64
    """Of a program that scores, forwards or backwards."""
    score_columns: int = 32
    score_warps: int = 4
    context_symbols: int = 128
    context_columns: int = 64
    context_warps: int = 8
    gather_symbols: int = 16
    """Of a program that goes back through the context."""
    gather_warps: int = 4
    splits: int = 4
    """The backward matmul has few outputs and a long sum, so that sum is split to fill the GPU."""
    sum_symbols: int = 32
    """Of a program that sums over the steps after the loop."""
    sum_columns: int = 32
    sum_turns: int = 4
    """The programs that share a row's steps after the loop."""


TILING = Tiling()
TILING_WITHOUT_TENSOR_CORES = Tiling(cell_weights=2048, symbols=16, sum_columns=16)
"""A plain matmul holds far more of its operands in each thread's registers."""


class Inputs(NamedTuple):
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


class Saved(NamedTuple):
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

    @property
    def scoring_operands(self) -> tuple[Tensor, ...]:
        """What each kernel that makes the activations reads, in the order of its parameters."""
        return (
            self.keys,
            self.weights,
            self.cumulative,
            self.location_kernel,
            self.score_weight,
            self.attended_lengths,
        )


def block_for(size: int) -> int:
    """Give the least block that holds this many elements."""
    block: int = max(next_power_of_2(size), _LEAST_BLOCK)
    return block


class Launches:
    """The sizes, and the grids and constants that a kernel and its backward kernel share."""

    def __init__(self, saved: Saved, settings: Settings) -> None:
        self.time, self.rows, self.width = saved.queries.shape
        _, self.symbols, self.memory = saved.values.shape
        self.hidden = saved.carried.shape[2]
        self.taps = saved.location_kernel.shape[1]
        has_tensor_cores = fusion.has_tensor_cores(saved.gates)
        # TF32 holds both half precisions' numbers exactly.
        self.precision = "tf32" if has_tensor_cores else "ieee"
        self.tiling = TILING if has_tensor_cores else TILING_WITHOUT_TENSOR_CORES

        width_block = block_for(self.width)
        unit_block = min(
            block_for(self.tiling.cell_weights // width_block), block_for(self.hidden), 64
        )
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
        }
        self.scores_grid = (self.rows, cdiv(self.symbols, self.tiling.symbols))
        self.scores: dict[str, Any] = {
            "WIDTH": self.width,
            "TAPS": self.taps,
            "SIGMOID": settings.sigmoid,
            "PRECISION": self.precision,
            "SYMBOL_BLOCK": self.tiling.symbols,
            "WIDTH_BLOCK": min(width_block, self.tiling.score_columns),
            "TAP_BLOCK": block_for(self.taps),
            "num_warps": self.tiling.score_warps,
        }
