"""The attention's recurrence under teacher forcing, with its backward pass written out.

The loop holds only what depends on the step before: the cell and the attention. The input's
product comes before it, and the large weights' gradients are single products after it. The
attention is in fp32 in every precision.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.tacotron import chunked
from halfstep.models.tacotron.attention import Attention, Memory
from halfstep.ops.matmul import PackedMatmul
from halfstep.ops.recurrent.cells import Cell, Noise, add_rows, wide
from halfstep.ops.recurrent.layer import Weights, hidden_gradients
from halfstep.ops.recurrent.steps import Steps
from halfstep.ops.tanh import tanh
from halfstep.runtime.autocast import to_autocast_dtype
from halfstep.runtime.cuda.graphs import GRAPHS

aten = torch.ops.aten


def attend(
    attention: Attention,
    cell: Weights,
    inputs: Tensor,
    memory: Memory,
    steps: Steps,
    noise: Noise | None,
    context_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The hidden states, contexts and attention weights of all steps, packed as ``inputs`` is.

    The cell takes the input and the last context side by side, in the order given.
    """
    sizes = [inputs.shape[1], memory.values.shape[2]][:: -1 if context_first else 1]
    of_input, of_context = cell.input.split(sizes, 1)[:: -1 if context_first else 1]
    projected = F.linear(inputs, of_input, cell.input_bias)
    narrow = to_autocast_dtype(projected, of_context, cell.hidden, attention.query.weight)
    with torch.autocast(inputs.device.type, enabled=False):
        kernel, bias = attention.folded()
        keys, values = (
            x.index_select(0, steps.order).to(kernel) for x in (memory.keys, memory.values)
        )
        is_padding, score_weight = memory.is_padding[steps.order], attention.score.weight[0]
        operands = *narrow, cell.hidden_bias, keys + bias, values, kernel, score_weight
        if GRAPHS.is_on:
            return chunked.attend(attention, cell, steps, noise, is_padding, operands)
        setting = _Setting(attention, cell.cell, steps, noise, is_padding)
        found: tuple[Tensor, Tensor, Tensor] = _Attending.apply(*operands, setting)  # type: ignore[no-untyped-call]
    return found


@dataclass(frozen=True)
class _Setting:
    attention: Attention
    cell: type[Cell]
    steps: Steps
    noise: Noise | None
    is_padding: Tensor


def _windows(history: Tensor, symbols: int, steps: Steps) -> list[Tensor]:
    """What each step's location filters see: ``(2, taps, rows, symbols)`` views."""
    return steps.before(history.unfold(2, symbols, 1).transpose(1, 2), dim=2)


class _Attending(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        context_weight: Tensor,
        hidden_weight: Tensor,
        query_weight: Tensor,
        hidden_bias: Tensor | None,
        keys: Tensor,
        values: Tensor,
        kernel: Tensor,
        score_weight: Tensor,
        setting: _Setting,
    ) -> tuple[Tensor, Tensor, Tensor]:
        steps, (batch, symbols, width), reach = setting.steps, keys.shape, kernel.shape[2] // 2
        cell = setting.cell.forwards(steps, setting.noise, projected)
        of_context, of_query = (
            PackedMatmul(context_weight, batch),
            PackedMatmul(query_weight, batch),
        )
        of_hidden, filters = PackedMatmul(hidden_weight, batch, hidden_bias), kernel.flatten(1).T
        contexts = steps.new_state(projected, values.shape[2])
        history = keys.new_zeros(2, batch + steps.frames, symbols + 2 * reach)
        weights, sums = history[:, :, reach : reach + symbols]
        squashed = projected.new_empty(steps.frames, symbols, width)
        scores = keys.new_empty(steps.frames, symbols)

        @functools.cache
        def first(rows: int) -> tuple[Tensor, Tensor, Tensor]:
            return keys[:rows].flatten(0, 1), values[:rows], setting.is_padding[:rows]

        reads = steps.before(contexts), steps.before(cell.hidden), steps.before(sums)
        writes = steps.after(contexts[:, None]), steps.after(weights), steps.after(sums)
        saves = steps.split(squashed), steps.split(scores)
        flat_scores = scores.view(-1).split_with_sizes([rows * symbols for rows in steps.sizes])
        every = zip(steps.split(projected), _windows(history, symbols, steps), strict=True)
        for t, (x, windows) in enumerate(every):
            own_keys, own_values, is_padding = first(rows := x.shape[0])
            hidden = cell.step(t, of_context(reads[0][t]).add_(x), of_hidden(reads[1][t]))
            flat = torch.addmm(own_keys, windows.reshape(len(filters), -1).T, filters)
            summed = flat.view(rows, -1, width).add_(of_query(hidden)[:, None])
            saves[0][t].copy_(tanh(summed, summed))
            torch.mv(flat, score_weight, out=flat_scores[t])
            weight = setting.attention.weights(saves[1][t], is_padding)
            writes[0][t].copy_(weight[:, None].bmm(own_values))
            torch.add(reads[2][t], writes[1][t].copy_(weight), out=writes[2][t])

        given = context_weight, hidden_weight, query_weight, values, kernel, score_weight
        ctx.save_for_backward(*given, contexts, history, squashed, scores, *cell.saved)
        ctx.setting = setting
        return cell.hidden[batch:], contexts[batch:], weights[batch:]

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        context_weight, hidden_weight, query_weight, values, kernel, score_weight, *rest = (
            ctx.saved_tensors
        )
        contexts, history, squashed, scores, *saved = rest
        setting, steps = ctx.setting, ctx.setting.steps
        (batch, symbols, _), (width, _, taps) = values.shape, kernel.shape
        cell, reach = setting.cell.backwards(steps, setting.noise, saved), taps // 2
        to_context, to_hidden = (
            PackedMatmul(context_weight.T, batch),
            PackedMatmul(hidden_weight.T, batch),
        )
        to_query = PackedMatmul(query_weight.T, batch)
        weights = history[0, batch:, reach : reach + symbols]
        # A score's weight is left out of the loop: it is a factor of all that follows from it.
        to_windows = (kernel.flip(2).flatten(1) * score_weight[:, None]).T
        grad_keys, grad_sums = (
            values.new_zeros(batch * symbols, width),
            values.new_zeros(batch, symbols),
        )
        grad_kernel, grad_score = values.new_zeros(2 * taps, width), torch.zeros_like(score_weight)
        grad_queries = contexts.new_empty(steps.frames, width)
        grad_hidden, grad_contexts = (grad.to(wide(grad.dtype), copy=True) for grad in given[:2])
        # Each tap's gradient goes to a shifted place, so their sum runs along a diagonal.
        spread = values.new_zeros(2, taps, batch, symbols + 2 * reach)
        strides = spread.stride(0), spread.stride(1) + 1, spread.stride(2), 1

        @functools.cache
        def first(rows: int) -> tuple[Tensor, ...]:
            diagonals = spread.as_strided((2, taps, rows, symbols), strides)
            inside, transposed = spread[:, :, :rows, reach : reach + symbols], values[:rows].mT
            return grad_keys[: rows * symbols], grad_sums[:rows], transposed, inside, diagonals

        slopes = _slopes(setting, scores)
        packed = grad_hidden, grad_contexts, grad_contexts[:, None], given[2][:, None], weights
        every = zip(
            *map(
                steps.split, (*packed, squashed, grad_queries, scores if slopes is None else slopes)
            ),
            _windows(history, symbols, steps),
            strict=True,
        )
        from_x = from_u = from_windows = None
        for t, parts in reversed(list(enumerate(every))):
            hidden, context, as_row, outer, weight, activation, query, slope, windows = parts
            own_keys, own_sums, transposed, inside, diagonals = first(rows := hidden.shape[0])
            add_rows(context, from_x)
            grad = torch.baddbmm(outer, as_row, transposed).view(rows, -1).add_(own_sums)
            grad = aten._softmax_backward_data(add_rows(grad, from_windows), weight, 1, grad.dtype)
            column = (grad if slopes is None else grad.mul_(slope)).view(-1, 1)
            activation = activation.view(-1, width).to(grad.dtype)
            grad_score.addmv_(activation.T, column.view(-1))
            inner = aten.tanh_backward(column, activation)
            own_keys.add_(inner)
            grad_kernel.addmm_(windows.reshape(2 * taps, -1), inner)
            inside.copy_(to_windows.mm(inner.T).view(inside.shape))
            from_windows, from_sums = diagonals.sum(1).unbind()
            own_sums.add_(from_sums)
            torch.mul(inner.view(rows, -1, width).sum(1), score_weight, out=query)
            grad_x, grad_u = cell.back(t, add_rows(hidden.add_(to_query(query)), from_u))
            from_x, from_u = to_context(grad_x), to_hidden(grad_u)

        grad_weight, grad_bias = hidden_gradients(cell, ctx.needs_input_grad[4])
        return (
            cell.grad_x,
            cell.grad_x.T @ steps.previous(contexts),
            grad_weight,
            grad_queries.T @ cell.hidden[batch:],
            grad_bias,
            grad_keys.view(batch, symbols, width) * score_weight,
            (steps.pad(weights).mT @ steps.pad(grad_contexts)).index_select(0, steps.order),
            (grad_kernel * score_weight).T.reshape(kernel.shape),
            grad_score,
            None,
        )


def _slopes(setting: _Setting, scores: Tensor) -> Tensor | None:
    """The derivative of what is done to a score before the softmax, unless that is nothing."""
    attention, steps = setting.attention, setting.steps
    slopes = (-scores).sigmoid() if attention.sigmoid else None
    if attention.padding == "zero":
        is_real = ~torch.cat([setting.is_padding[:rows] for rows in steps.sizes])
        slopes = is_real.to(scores.dtype) if slopes is None else slopes * is_real
    return slopes
