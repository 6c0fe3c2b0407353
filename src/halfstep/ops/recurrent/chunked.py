"""A recurrent layer as CUDA graphs: the twin of ``Weights.recur`` on a grid of a few sizes."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.recurrent import dense
from halfstep.ops.recurrent.cells import Lstm, Noise, wide
from halfstep.ops.recurrent.dense import Backwards, DenseCell, Forwards
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import Steps
from halfstep.runtime.autocast import to_autocast_dtype
from halfstep.runtime.cuda.graphs import GRAPHS, Tensors, in_chunks, scan
from halfstep.runtime.cuda.shapes import rounded


class Grid:
    """Converts between packed frames and ``(time, rows, ...)``, with both sizes rounded up.

    A row runs on after its end, on zeros. Nothing reads that, so no gradient comes from it.
    """

    def __init__(self, steps: Steps) -> None:
        self.time, self.rows = in_chunks(steps.time), rounded(steps.batch, 8)
        self._places = steps.places(self.rows)

    def spread(self, packed: Tensor) -> Tensor:
        zeros = packed.new_zeros(self.time * self.rows, *packed.shape[1:])
        return torch.unflatten(zeros.index_copy_(0, self._places, packed), 0, (self.time, -1))

    def pack(self, spread: Tensor) -> Tensor:
        return spread.flatten(0, 1).index_select(0, self._places)

    def cell(self, weights: Weights, noise: Noise | None) -> tuple[DenseCell, Tensor | None]:
        """The cell, and the masks on its state."""
        cell = DenseCell(weights.cell is Lstm, bool(noise and noise.is_zoneout))
        return cell, self.spread(noise.mask.to(wide(weights.hidden.dtype))) if noise else None


def recur(weights: Weights, projected: Tensor, steps: Steps, noise: Noise | None) -> Tensor:
    """The hidden states, ``(frames, width)``, by graphs if that path is on."""
    if not GRAPHS.is_on:
        return weights.recur(projected, steps, noise)
    grid, (projected, weight) = Grid(steps), to_autocast_dtype(projected, weights.hidden)
    given = grid.spread(projected), weight, weights.hidden_bias, *grid.cell(weights, noise)
    return grid.pack(_Recurrence.apply(*given))  # type: ignore[no-untyped-call]


def _forwards(projected: Tensor, **given: Any) -> Tensors:
    cell = Forwards(**given)
    for x in projected:
        cell.step(x)
    return cell.results()


def _backwards(grads: Tensor, **given: Any) -> Tensors:
    cell, grads = Backwards(**given), grads.to(wide(grads.dtype))
    for t in reversed(range(len(grads))):
        cell.step(t, grads[t])
    return cell.results()


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cell: DenseCell,
        masks: Tensor | None,
    ) -> Tensor:
        found = scan(
            _forwards,
            {"cell": cell, "weight": weight, "bias": None if bias is None else bias.to(weight)},
            dense.zero_state(projected, weight.shape[1]),
            {"projected": projected, "masks": masks},
        )
        ctx.save_for_backward(weight, masks, found["outputs"], found["gates"], found["memories"])
        ctx.cell = cell
        return found["outputs"]

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, masks, outputs, gates, memories = ctx.saved_tensors
        found = scan(
            _backwards,
            {"cell": ctx.cell, "weight": weight},
            dense.zero_state(grads, weight.shape[1], "grad_"),
            {"grads": grads, "gates": gates, "memories": memories, "masks": masks},
            reverse=True,
        )
        of_hidden = dense.hidden_gradients(found, outputs, ctx.needs_input_grad[2])
        return found["grad_x"], *of_hidden, None, None
