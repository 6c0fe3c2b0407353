"""The attention's recurrence as CUDA graphs: the twin of ``attending`` on a grid of a few sizes.

A history is ``(rows, 2, symbols)``: the last weights, and the sum of all so far. The backward pass
makes the attention's activations again, a chunk at once, since they are its largest tensor by far.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.tacotron.attention import Attention
from halfstep.ops.recurrent import dense
from halfstep.ops.recurrent.cells import Noise
from halfstep.ops.recurrent.chunked import Grid
from halfstep.ops.recurrent.dense import Backwards, DenseCell, Forwards
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import Steps
from halfstep.runtime.cuda.graphs import Tensors, scan
from halfstep.runtime.cuda.shapes import rounded

aten = torch.ops.aten

_FIXED = ("context_weight", "weight", "query_weight", "keys", "values", "kernel", "score_weight")
_SAVED = ("gates", "memories", "histories", "queries", "weights")


def attend(
    attention: Attention,
    cell: Weights,
    steps: Steps,
    noise: Noise | None,
    is_padding: Tensor,
    operands: tuple[Any, ...],
) -> tuple[Tensor, Tensor, Tensor]:
    """With the operands of ``attending``'s own function, whose rows are longest first."""
    projected, *matrices, bias, keys, values, kernel, score_weight = operands
    grid, (batch, symbols) = Grid(steps), is_padding.shape
    more = 0, rounded(symbols, 32) - symbols, 0, grid.rows - batch
    keys, values = (F.pad(x, (0, 0, *more)) for x in (keys, values))
    offsets = keys.new_zeros(grid.rows, keys.shape[1])
    offsets[:, symbols:].fill_(-math.inf)
    if attention.padding == "masked":
        offsets[:batch, :symbols].masked_fill_(is_padding, -math.inf)
    is_scored = F.pad((~is_padding).to(keys), more) if attention.padding == "zero" else None
    kind, masks = grid.cell(cell, noise)
    found = _Attending.apply(  # type: ignore[no-untyped-call]
        {"cell": kind, "sigmoid": attention.sigmoid, "is_scored": is_scored},
        offsets,
        masks,
        grid.spread(projected),
        bias,
        *matrices,
        keys,
        values,
        kernel,
        score_weight,
    )
    hidden, contexts, weights = map(grid.pack, found)
    return hidden, contexts, weights[:, :symbols]


def _activations(
    history: Tensor, query: Tensor, keys: Tensor, kernel: Tensor
) -> tuple[Tensor, Tensor]:
    """What the location filters see, ``(..., symbols, 2 * taps)``, and what is scored."""
    taps = kernel.shape[2]
    windows = F.pad(history, (taps // 2, taps // 2)).unfold(-1, taps, 1).transpose(-3, -2)
    windows = windows.reshape(*windows.shape[:-2], -1)
    return windows, (windows @ kernel.flatten(1).T).add_(keys).add_(query[..., None, :]).tanh_()


def _forwards(
    projected: Tensor,
    context: Tensor,
    history: Tensor,
    context_weight: Tensor,
    query_weight: Tensor,
    keys: Tensor,
    values: Tensor,
    kernel: Tensor,
    score_weight: Tensor,
    offsets: Tensor,
    is_scored: Tensor | None,
    sigmoid: bool,
    **of_cell: Any,
) -> Tensors:
    cell, steps = Forwards(**of_cell), []
    for x in projected:
        query = cell.step(x.addmm_(context, context_weight.T)) @ query_weight.T
        scores = _activations(history, query, keys, kernel)[1] @ score_weight
        scores = F.logsigmoid(scores) if sigmoid else scores
        weights = (scores if is_scored is None else scores * is_scored).add_(offsets).softmax(1)
        context = weights[:, None].bmm(values)[:, 0].to(x.dtype)
        steps.append((context, weights, query, history))
        history = torch.stack([weights, history[:, 1] + weights], 1)
    joined = map(torch.stack, zip(*steps, strict=True))
    found = dict(zip(("contexts", "weights", "queries", "histories"), joined, strict=True))
    return found | cell.results() | {"context": context, "history": history}


def _backwards(
    of_outputs: Tensor,
    of_contexts: Tensor,
    of_weights: Tensor,
    histories: Tensor,
    queries: Tensor,
    weights: Tensor,
    grad_context: Tensor,
    grad_history: Tensor,
    grad_keys: Tensor,
    grad_kernel: Tensor,
    grad_score: Tensor,
    context_weight: Tensor,
    query_weight: Tensor,
    keys: Tensor,
    values: Tensor,
    kernel: Tensor,
    score_weight: Tensor,
    is_scored: Tensor | None,
    sigmoid: bool,
    **of_cell: Any,
) -> Tensors:
    cell, (rows, symbols, _), taps = Backwards(**of_cell), keys.shape, kernel.shape[2]
    windows, squashed = _activations(histories, queries, keys, kernel)
    inner = aten.tanh_backward(score_weight.expand_as(squashed), squashed).contiguous()
    slopes = None if is_scored is None else is_scored.expand_as(weights)
    if sigmoid:
        slopes = (squashed @ -score_weight).sigmoid_().mul_(1 if slopes is None else slopes)
    of_outputs, of_contexts = of_outputs.to(keys.dtype), of_contexts.to(keys.dtype)
    of_scores, of_queries = [], []
    for t in reversed(range(len(weights))):
        context = of_contexts[t].add_(grad_context)
        grad = of_weights[t].add_(grad_history.sum(1))
        grad[:, None].baddbmm_(context[:, None], values.mT)
        grad = aten._softmax_backward_data(grad, weights[t], 1, grad.dtype)
        of_scores.append(grad if slopes is None else grad.mul_(slopes[t]))
        of_queries.append(inner[t].mul_(grad[:, :, None]).sum(1).to(queries.dtype))
        by_tap = (inner[t] @ kernel.flatten(1)).view(rows, symbols, 2, taps).transpose(1, 2)
        folded = aten.unfold_backward(by_tap, [rows, 2, symbols + taps - 1], 2, taps, 1)
        of_sums, grad_history = grad_history[:, 1], folded.narrow(2, taps // 2, symbols)
        grad_history[:, 1].add_(of_sums)
        grad_x = cell.step(t, of_outputs[t].add_(of_queries[-1] @ query_weight))
        grad_context = grad_x @ context_weight
    flat_scores = torch.stack(of_scores[::-1]).flatten()
    return cell.results() | {
        "grad_contexts": of_contexts,
        "grad_queries": torch.stack(of_queries[::-1]),
        "grad_context": grad_context,
        "grad_history": grad_history,
        "grad_keys": grad_keys + inner.sum(0),
        "grad_kernel": grad_kernel
        + (inner.flatten(0, 2).T @ windows.flatten(0, 2)).view_as(kernel),
        "grad_score": grad_score.addmv(squashed.flatten(0, 2).T, flat_scores),
    }


class _Attending(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        setting: dict[str, DenseCell | Tensor | bool | None],
        offsets: Tensor,
        masks: Tensor | None,
        projected: Tensor,
        bias: Tensor | None,
        *operands: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        fixed = dict(zip(_FIXED, operands, strict=True))
        weight, (rows, symbols, width) = fixed["weight"], fixed["values"].shape
        state = {
            "context": projected.new_zeros(rows, width),
            "history": offsets.new_zeros(rows, 2, symbols),
        }
        found = scan(
            _forwards,
            setting
            | fixed
            | {"offsets": offsets, "bias": None if bias is None else bias.to(weight)},
            state | dense.zero_state(projected, weight.shape[1]),
            {"projected": projected, "masks": masks},
        )
        saved = (found[name] for name in ("outputs", "contexts", *_SAVED))
        ctx.save_for_backward(*operands, masks, *saved)
        ctx.setting = setting
        return found["outputs"], found["contexts"], found["weights"]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        fixed = dict(zip(_FIXED, ctx.saved_tensors, strict=False))
        masks, outputs, contexts, *rest = ctx.saved_tensors[len(_FIXED) :]
        saved = dict(zip(_SAVED, rest, strict=True))
        like = {
            "grad_context": contexts[0],
            "grad_history": saved["histories"][0],
            "grad_keys": fixed["keys"],
            "grad_kernel": fixed["kernel"],
            "grad_score": fixed["score_weight"],
        }
        state = {name: torch.zeros_like(x) for name, x in like.items()}
        given = dict(zip(("of_outputs", "of_contexts", "of_weights"), grads, strict=True))
        found = scan(
            _backwards,
            ctx.setting | fixed,
            state | dense.zero_state(outputs, outputs.shape[2], "grad_"),
            given | saved | {"masks": masks},
            reverse=True,
        )
        grad_weight, grad_bias = dense.hidden_gradients(found, outputs, ctx.needs_input_grad[4])
        return (
            *[None] * 3,
            found["grad_x"],
            grad_bias,
            dense.weight_gradient(found["grad_x"], contexts, lag=1),
            grad_weight,
            dense.weight_gradient(found["grad_queries"], outputs),
            found["grad_keys"],
            saved["weights"].permute(1, 2, 0) @ found["grad_contexts"].transpose(0, 1),
            found["grad_kernel"],
            found["grad_score"],
        )
