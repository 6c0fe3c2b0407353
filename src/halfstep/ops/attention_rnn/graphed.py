"""The attention's recurrence as CUDA graphs. It computes what ``packed`` does, in fixed shapes.

Sequences are ``(time, rows, ...)``. A history is ``(rows, 2, symbols)``: the last weights, and the
sum of all so far. The backward pass makes the attention's activations again, a chunk at once, since
they are its largest tensor by far.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.attention_rnn.operands import Attended, Operands, Settings
from halfstep.ops.dtypes import at_least_fp32
from halfstep.ops.recurrent import graphed_cells
from halfstep.ops.recurrent.graphed_cells import CellSettings, ChunkBackward, ChunkForward
from halfstep.ops.recurrent.graphed_layer import Grid, cell_settings
from halfstep.runtime import torch_compat
from halfstep.runtime.cuda.graphs import Tensors, scan
from halfstep.runtime.cuda.shapes import bucketed_size

aten = torch.ops.aten

_SYMBOL_MULTIPLE = 32


def attend(operands: Operands, settings: Settings) -> Attended:
    """Run the recurrence over all steps, with the rows, steps and symbols padded to few sizes."""
    grid = Grid(settings.steps)
    is_padding = settings.is_padding
    batch, symbols = is_padding.shape
    more_symbols_and_rows = (
        0,
        bucketed_size(symbols, _SYMBOL_MULTIPLE) - symbols,
        0,
        grid.rows - batch,
    )
    keys = F.pad(operands.keys, (0, 0, *more_symbols_and_rows))
    values = F.pad(operands.values, (0, 0, *more_symbols_and_rows))

    score_offsets = keys.new_zeros(grid.rows, keys.shape[1])
    score_offsets[:, symbols:].fill_(-math.inf)
    score_mask = None
    if settings.padding == "masked":
        score_offsets[:batch, :symbols].masked_fill_(is_padding, -math.inf)
    elif settings.padding == "zero":
        score_mask = F.pad((~is_padding).to(keys), more_symbols_and_rows)

    hidden, contexts, weights = _GraphedAttentionRnn.apply(  # type: ignore[no-untyped-call]
        _GraphSettings(
            cell_settings=cell_settings(settings.cell_type, settings.noise),
            sigmoid=settings.sigmoid,
            score_mask=score_mask,
        ),
        score_offsets,
        grid.pad_mask(settings.noise, at_least_fp32(operands.hidden_weight.dtype)),
        *operands._replace(projected=grid.pad(operands.projected), keys=keys, values=values),
    )
    return Attended(grid.pack(hidden), grid.pack(contexts), grid.pack(weights)[:, :symbols])


@dataclass(frozen=True)
class _GraphSettings:
    """What both passes need and gets no gradient."""

    cell_settings: CellSettings
    sigmoid: bool
    score_mask: Tensor | None
    """``(rows, symbols)``: 0 where a score is set to zero, and 1 elsewhere."""


class _Saved(NamedTuple):
    """What the backward pass reads: some of the ``Operands``, and ``(time, rows, ...)`` results."""

    context_weight: Tensor
    hidden_weight: Tensor
    query_weight: Tensor
    keys: Tensor
    values: Tensor
    location_kernel: Tensor
    score_weight: Tensor
    masks: Tensor | None
    outputs: Tensor
    contexts: Tensor
    gates: Tensor
    previous_cell_states: Tensor
    histories: Tensor
    queries: Tensor
    weights: Tensor


def _fixed_operands(source: Operands | _Saved) -> Tensors:
    """Name the operands that every step reads, in both passes."""
    return {
        "context_weight": source.context_weight,
        "hidden_weight": source.hidden_weight,
        "query_weight": source.query_weight,
        "keys": source.keys,
        "values": source.values,
        "location_kernel": source.location_kernel,
        "score_weight": source.score_weight,
    }


class _GraphedAttentionRnn(torch.autograd.Function):
    """The recurrence as one scan forwards, and one backwards."""

    @staticmethod
    def forward(
        ctx: Any,
        settings: _GraphSettings,
        score_offsets: Tensor,
        masks: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Map padded ``Operands`` to the hidden states, contexts and weights.

        ``score_offsets (rows, symbols)`` is minus infinity where a symbol must get no weight.
        """
        operands = Operands(*tensors)
        projected = operands.projected
        rows, symbols, memory_width = operands.values.shape
        state = {
            "context": projected.new_zeros(rows, memory_width),
            "history": score_offsets.new_zeros(rows, 2, symbols),
        }
        hidden_bias = operands.hidden_bias
        if hidden_bias is not None:
            hidden_bias = hidden_bias.to(operands.hidden_weight)
        results = scan(
            _forward_chunk,
            fixed={
                **vars(settings),
                **_fixed_operands(operands),
                "score_offsets": score_offsets,
                "hidden_bias": hidden_bias,
            },
            state=state | graphed_cells.initial_state(projected, operands.hidden_weight.shape[1]),
            sequences={"projected": projected, "masks": masks},
        )
        saved = _Saved(
            **_fixed_operands(operands),
            masks=masks,
            outputs=results["outputs"],
            contexts=results["contexts"],
            gates=results["gates"],
            previous_cell_states=results["previous_cell_states"],
            histories=results["histories"],
            queries=results["queries"],
            weights=results["weights"],
        )
        ctx.save_for_backward(*saved)
        ctx.settings = settings
        ctx.needs_bias_gradient = operands.needs_bias_gradient
        return saved.outputs, saved.contexts, saved.weights

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate through time, to all of the ``Operands``."""
        saved = _Saved(*ctx.saved_tensors)
        grad_hidden, grad_contexts, grad_weights = grad_outputs
        state = {
            "grad_context": torch.zeros_like(saved.contexts[0]),
            "grad_history": torch.zeros_like(saved.histories[0]),
            "grad_keys": torch.zeros_like(saved.keys),
            "grad_kernel": torch.zeros_like(saved.location_kernel),
            "grad_score_weight": torch.zeros_like(saved.score_weight),
        }
        results = scan(
            _backward_chunk,
            fixed={**vars(ctx.settings), **_fixed_operands(saved)},
            state=state | graphed_cells.initial_gradients(saved.outputs, saved.outputs.shape[2]),
            sequences={
                "grad_outputs": grad_hidden,
                "grad_contexts": grad_contexts,
                "grad_weights": grad_weights,
                "gates": saved.gates,
                "previous_cell_states": saved.previous_cell_states,
                "histories": saved.histories,
                "queries": saved.queries,
                "weights": saved.weights,
                "masks": saved.masks,
            },
            reverse=True,
        )
        grad_projected = results["grad_from_input"]
        grad_hidden_weight, grad_hidden_bias = graphed_cells.hidden_gradients(
            results, saved.outputs, needs_bias=ctx.needs_bias_gradient
        )
        gradients = Operands(
            projected=grad_projected,
            context_weight=graphed_cells.weight_gradient(grad_projected, saved.contexts, lag=1),
            hidden_weight=grad_hidden_weight,
            query_weight=graphed_cells.weight_gradient(results["grad_queries"], saved.outputs),
            hidden_bias=grad_hidden_bias,
            keys=results["grad_keys"],
            values=saved.weights.permute(1, 2, 0) @ results["grad_contexts"].transpose(0, 1),
            location_kernel=results["grad_kernel"],
            score_weight=results["grad_score_weight"],
        )
        return None, None, None, *gradients


def _location_windows(history: Tensor, taps: int) -> Tensor:
    """Unfold ``(..., 2, symbols)`` for the location kernel: ``(..., symbols, 2 * taps)``."""
    windows = F.pad(history, (taps // 2, taps // 2)).unfold(-1, taps, 1).transpose(-3, -2)
    return windows.reshape(*windows.shape[:-2], -1)


def _activations(windows: Tensor, query: Tensor, keys: Tensor, location_kernel: Tensor) -> Tensor:
    """Compute what is scored, ``(..., symbols, width)``, for one step or for a chunk."""
    location = windows @ location_kernel.flatten(1).T
    return location.add_(keys).add_(query[..., None, :]).tanh_()


def _forward_chunk(
    *,
    # The chunk's sequence.
    projected: Tensor,
    # The state before the chunk.
    context: Tensor,
    history: Tensor,
    # The same for all chunks.
    context_weight: Tensor,
    query_weight: Tensor,
    keys: Tensor,
    values: Tensor,
    location_kernel: Tensor,
    score_weight: Tensor,
    score_offsets: Tensor,
    score_mask: Tensor | None,
    sigmoid: bool,
    **cell_arguments: Any,
) -> Tensors:
    """Go forwards through one chunk of steps."""
    cell = ChunkForward(**cell_arguments)
    taps = location_kernel.shape[2]
    contexts = []
    all_weights = []
    queries = []
    histories = []
    for from_input in projected:
        hidden = cell.step(from_input.addmm_(context, context_weight.T))
        query = hidden @ query_weight.T
        scores = (
            _activations(_location_windows(history, taps), query, keys, location_kernel)
            @ score_weight
        )
        if sigmoid:
            scores = F.logsigmoid(scores)
        if score_mask is not None:
            scores = scores * score_mask
        weights = scores.add_(score_offsets).softmax(1)
        context = weights[:, None].bmm(values)[:, 0].to(from_input.dtype)

        contexts.append(context)
        all_weights.append(weights)
        queries.append(query)
        histories.append(history)
        history = torch.stack([weights, history[:, 1] + weights], 1)
    return {
        "contexts": torch.stack(contexts),
        "weights": torch.stack(all_weights),
        "queries": torch.stack(queries),
        "histories": torch.stack(histories),
        **cell.results(),
        "context": context,
        "history": history,
    }


def _backward_chunk(
    *,
    # The chunk's sequences.
    grad_outputs: Tensor,
    grad_contexts: Tensor,
    grad_weights: Tensor,
    histories: Tensor,
    queries: Tensor,
    weights: Tensor,
    # The state after the chunk: what the next step passes back, and three sums over the steps.
    grad_context: Tensor,
    grad_history: Tensor,
    grad_keys: Tensor,
    grad_kernel: Tensor,
    grad_score_weight: Tensor,
    # The same for all chunks.
    context_weight: Tensor,
    query_weight: Tensor,
    keys: Tensor,
    values: Tensor,
    location_kernel: Tensor,
    score_weight: Tensor,
    score_mask: Tensor | None,
    sigmoid: bool,
    **cell_arguments: Any,
) -> Tensors:
    """Go backwards through one chunk of steps, by the equations in ``packed``."""
    cell = ChunkBackward(**cell_arguments)
    windows = _location_windows(histories, taps=location_kernel.shape[2])
    activations = _activations(windows, queries, keys, location_kernel)
    # The gradient of the sum inside the tanh, once the loop has multiplied each score's into it.
    grad_sums = aten.tanh_backward(score_weight.expand_as(activations), activations).contiguous()
    # The derivative of what is done to a score before the softmax, unless that is nothing.
    slopes = None if score_mask is None else score_mask.expand_as(weights)
    if sigmoid:
        slopes = (activations @ -score_weight).sigmoid_().mul_(1 if slopes is None else slopes)
    grad_outputs = grad_outputs.to(keys.dtype)
    grad_contexts = grad_contexts.to(keys.dtype)

    all_grad_scores: list[Tensor] = []
    grad_queries: list[Tensor] = []
    for t in reversed(range(len(weights))):
        grad_context = grad_contexts[t].add_(grad_context)
        grad_step_weights = grad_weights[t].add_(grad_history.sum(1))
        grad_step_weights[:, None].baddbmm_(grad_context[:, None], values.mT)
        grad_scores = torch_compat.softmax_backward(grad_step_weights, weights[t], dim=1)
        if slopes is not None:
            grad_scores.mul_(slopes[t])
        grad_sum = grad_sums[t].mul_(grad_scores[:, :, None])
        grad_query = grad_sum.sum(1).to(queries.dtype)
        grad_history = _history_gradient(grad_sum, location_kernel, next_gradient=grad_history)
        grad_from_input = cell.step(t, grad_outputs[t].add_(grad_query @ query_weight))
        grad_context = grad_from_input @ context_weight
        all_grad_scores.insert(0, grad_scores)
        grad_queries.insert(0, grad_query)

    flat_grad_scores = torch.stack(all_grad_scores).flatten()
    results = cell.results()
    results["grad_contexts"] = grad_contexts
    results["grad_queries"] = torch.stack(grad_queries)
    results["grad_context"] = grad_context
    results["grad_history"] = grad_history
    results["grad_keys"] = grad_keys + grad_sums.sum(0)
    grad_location_matrix = grad_sums.flatten(0, 2).T @ windows.flatten(0, 2)
    results["grad_kernel"] = grad_kernel + grad_location_matrix.view_as(location_kernel)
    flat_activations = activations.flatten(0, 2)
    results["grad_score_weight"] = grad_score_weight.addmv(flat_activations.T, flat_grad_scores)
    return results


def _history_gradient(grad_sum: Tensor, location_kernel: Tensor, next_gradient: Tensor) -> Tensor:
    """Compute the gradient of the history that a step read, ``(rows, 2, symbols)``."""
    rows, symbols, _ = grad_sum.shape
    taps = location_kernel.shape[2]
    grad_windows = (grad_sum @ location_kernel.flatten(1)).view(rows, symbols, 2, taps)
    padded_shape = [rows, 2, symbols + taps - 1]
    grad_padded: Tensor = aten.unfold_backward(
        grad_windows.transpose(1, 2), padded_shape, 2, taps, 1
    )
    grad_history = grad_padded.narrow(2, taps // 2, symbols)
    grad_history[:, 1].add_(next_gradient[:, 1])  # the cumulative weights also feed the next sum
    return grad_history
