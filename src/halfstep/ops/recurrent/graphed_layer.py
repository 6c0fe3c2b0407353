"""A recurrent layer as CUDA graphs. It computes what ``layer`` does, in fixed shapes."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.dtypes import at_least_fp32
from halfstep.ops.recurrent import graphed_cells
from halfstep.ops.recurrent.cells import CellType, StateNoise
from halfstep.ops.recurrent.graphed_cells import CellSettings, ChunkBackward, ChunkForward
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.lstm import LSTM
from halfstep.ops.recurrent.steps import PackedSteps
from halfstep.runtime.autocast import to_autocast_dtype
from halfstep.runtime.cuda.graphs import GRAPHS, Tensors, round_up_to_chunks, scan
from halfstep.runtime.cuda.shapes import bucketed_size

_ROW_MULTIPLE = 8


def unroll(
    weights: Weights, projected: Tensor, steps: PackedSteps, noise: StateNoise | None
) -> Tensor:
    """Compute the hidden states, ``(frames, width)``, by CUDA graphs if that path is on."""
    if not GRAPHS.is_on:
        return weights.unroll(projected, steps, noise)
    grid = Grid(steps)
    projected, hidden_weight = to_autocast_dtype(projected, weights.hidden_weight)
    hidden = _GraphedRecurrence.apply(  # type: ignore[no-untyped-call]
        grid.pad(projected),
        hidden_weight,
        weights.hidden_bias,
        cell_settings(weights.cell_type, noise),
        grid.pad_mask(noise, at_least_fp32(weights.hidden_weight.dtype)),
    )
    return grid.pack(hidden)


class Grid:
    """Converts between packed frames and ``(time, rows, ...)``, with both sizes rounded up.

    The rows are longest first. A row runs on after its end, on zeros. Nothing reads that, so no
    gradient comes from it.
    """

    def __init__(self, steps: PackedSteps) -> None:
        self.time = round_up_to_chunks(steps.time)
        self.rows = bucketed_size(steps.batch, _ROW_MULTIPLE)
        self._places = steps.places_in_grid(self.rows)

    def pad(self, packed: Tensor) -> Tensor:
        """Convert ``(frames, ...)`` to ``(time, rows, ...)``."""
        padded = packed.new_zeros(self.time * self.rows, *packed.shape[1:])
        padded.index_copy_(0, self._places, packed)
        return torch.unflatten(padded, 0, (self.time, -1))

    def pack(self, padded: Tensor) -> Tensor:
        """Convert ``(time, rows, ...)`` to ``(frames, ...)``."""
        return padded.flatten(0, 1).index_select(0, self._places)

    def pad_mask(self, noise: StateNoise | None, dtype: torch.dtype) -> Tensor | None:
        """Convert the noise's mask, if there is any, to ``(time, rows, width)``."""
        return self.pad(noise.mask.to(dtype)) if noise else None


def cell_settings(cell_type: CellType, noise: StateNoise | None) -> CellSettings:
    """Describe a cell and its noise for ``graphed_cells``."""
    return CellSettings(
        is_lstm=cell_type is LSTM, is_zoneout=noise is not None and noise.is_zoneout
    )


def _forward_chunk(projected: Tensor, **cell_arguments: Any) -> Tensors:
    cell = ChunkForward(**cell_arguments)
    for from_input in projected:
        cell.step(from_input)
    return cell.results()


def _backward_chunk(grad_outputs: Tensor, **cell_arguments: Any) -> Tensors:
    cell = ChunkBackward(**cell_arguments)
    grad_outputs = grad_outputs.to(at_least_fp32(grad_outputs.dtype))
    for t in reversed(range(len(grad_outputs))):
        cell.step(t, grad_outputs[t])
    return cell.results()


class _GraphedRecurrence(torch.autograd.Function):
    """The recurrence as one scan forwards, and one backwards."""

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        hidden_weight: Tensor,
        hidden_bias: Tensor | None,
        settings: CellSettings,
        masks: Tensor | None,
    ) -> Tensor:
        """Map ``projected (time, rows, gates * width)`` to ``(time, rows, width)``."""
        results = scan(
            _forward_chunk,
            fixed={
                "cell_settings": settings,
                "hidden_weight": hidden_weight,
                "hidden_bias": None if hidden_bias is None else hidden_bias.to(hidden_weight),
            },
            state=graphed_cells.initial_state(projected, width=hidden_weight.shape[1]),
            sequences={"projected": projected, "masks": masks},
        )
        outputs = results["outputs"]
        ctx.save_for_backward(
            hidden_weight, masks, outputs, results["gates"], results["previous_cell_states"]
        )
        ctx.settings = settings
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate through time, to ``projected`` and the hidden weight and bias."""
        hidden_weight, masks, outputs, gates, previous_cell_states = ctx.saved_tensors
        results = scan(
            _backward_chunk,
            fixed={"cell_settings": ctx.settings, "hidden_weight": hidden_weight},
            state=graphed_cells.initial_gradients(grad_outputs, width=hidden_weight.shape[1]),
            sequences={
                "grad_outputs": grad_outputs,
                "gates": gates,
                "previous_cell_states": previous_cell_states,
                "masks": masks,
            },
            reverse=True,
        )
        grad_weight, grad_bias = graphed_cells.hidden_gradients(
            results, outputs, needs_bias=ctx.needs_input_grad[2]
        )
        return results["grad_from_input"], grad_weight, grad_bias, None, None
