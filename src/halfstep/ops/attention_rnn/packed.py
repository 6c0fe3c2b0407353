"""The attention's recurrence on packed steps, with its backward pass written out.

The package's docstring has the forward equations. A step backwards is::

    grad_weights += grad_context @ values.T + the gradient of the next step's history
    grad_scores = normalise'(grad_weights)
    grad_score_weight += activations.T @ grad_scores
    grad_sum = grad_scores * (1 - activations^2) * score_weight
    grad_keys += grad_sum
    grad_location_kernel += windows.T @ grad_sum
    grad_history = convolve(grad_sum, the flipped location_kernel)
    grad_query = grad_sum, summed over the symbols

and then the cell's own. ``grad_sum`` is the gradient of the sum inside the tanh. Its factor
``score_weight`` is the same at every step, so the loop leaves it out, and it is applied to the far
smaller tensors that follow from it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.ops.attention_rnn.operands import Attended, Operands, Settings
from halfstep.ops.dtypes import at_least_fp32
from halfstep.ops.matmul import PackedMatmul
from halfstep.ops.recurrent.cells import CellActivations
from halfstep.ops.recurrent.steps import PackedSteps, add_to_first_rows
from halfstep.ops.tanh import tanh
from halfstep.runtime import torch_compat

aten = torch.ops.aten


def attend(operands: Operands, settings: Settings) -> Attended:
    """Run the recurrence over all steps. Call it with autocast off."""
    return Attended(*_AttentionRnn.apply(settings, *operands))  # type: ignore[no-untyped-call]


class _Saved(NamedTuple):
    """What the backward pass reads: some of the ``Operands``, and the results of all steps."""

    context_weight: Tensor
    hidden_weight: Tensor
    query_weight: Tensor
    values: Tensor
    location_kernel: Tensor
    score_weight: Tensor
    contexts: Tensor
    """A state, ``(batch + frames, memory)``."""
    history: Tensor
    """``(2, batch + frames, symbols + taps - 1)``: the weights and the cumulative weights, as two
    states, with the location convolution's zero padding around the symbols."""
    activations: Tensor
    """``(frames, symbols, width)``"""
    scores: Tensor
    """``(frames, symbols)``"""
    cell_gates: Tensor
    cell_hidden: Tensor
    cell_inner: Tensor


class _AttentionRnn(torch.autograd.Function):
    """Connects the two loops to autograd."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Map the ``Operands`` to the fields of ``Attended``."""
        operands = Operands(*tensors)
        loop = _ForwardLoop(operands, settings)
        for t in range(settings.steps.time):
            loop.step(t)
        ctx.save_for_backward(*loop.saved)
        ctx.settings = settings
        ctx.needs_bias_gradient = operands.needs_bias_gradient
        return tuple(loop.results())

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate through time, to all of the ``Operands``."""
        loop = _BackwardLoop(_Saved(*ctx.saved_tensors), ctx.settings, Attended(*grad_outputs))
        for t in reversed(range(ctx.settings.steps.time)):
            loop.step(t)
        return None, *loop.gradients(ctx.needs_bias_gradient)


def _location_windows(history: Tensor, symbols: int, steps: PackedSteps) -> list[Tensor]:
    """Make the views that each step's location kernel reads: ``(2, taps, rows, symbols)``."""
    return steps.before(history.unfold(2, symbols, 1).transpose(1, 2), dim=2)


class _ForwardLoop:
    """The forward pass. It makes its views before the loop, where they cost far less."""

    def __init__(self, operands: Operands, settings: Settings) -> None:
        self._operands = operands
        self._settings = settings
        steps = settings.steps
        projected = operands.projected
        batch, symbols, width = operands.keys.shape
        margin = operands.location_kernel.shape[2] // 2

        self._cell = settings.cell_type.forward(steps, settings.noise, projected)
        self._context_matmul = PackedMatmul(operands.context_weight, batch)
        self._query_matmul = PackedMatmul(operands.query_weight, batch)
        self._hidden_matmul = PackedMatmul(operands.hidden_weight, batch, operands.hidden_bias)
        self._location_matrix = operands.location_kernel.flatten(1).T  # (2 * taps, width)

        saved = _Saved(
            context_weight=operands.context_weight,
            hidden_weight=operands.hidden_weight,
            query_weight=operands.query_weight,
            values=operands.values,
            location_kernel=operands.location_kernel,
            score_weight=operands.score_weight,
            contexts=steps.new_state(projected, operands.values.shape[2]),
            history=operands.keys.new_zeros(2, batch + steps.frames, symbols + 2 * margin),
            activations=projected.new_empty(steps.frames, symbols, width),
            scores=operands.keys.new_empty(steps.frames, symbols),
            cell_gates=self._cell.activations.gates,
            cell_hidden=self._cell.activations.hidden,
            cell_inner=self._cell.activations.inner,
        )
        self.saved = saved
        self._all_weights, cumulative = saved.history[:, :, margin : margin + symbols]

        # What each step reads.
        self._projected = steps.split(projected)
        self._previous_context = steps.before(saved.contexts)
        self._previous_hidden = steps.before(saved.cell_hidden)
        self._previous_cumulative = steps.before(cumulative)
        self._windows = _location_windows(saved.history, symbols, steps)

        # What each step writes.
        self._context = steps.after(saved.contexts[:, None])
        self._weights = steps.after(self._all_weights)
        self._cumulative = steps.after(cumulative)
        self._activations = steps.split(saved.activations)
        self._scores = steps.split(saved.scores)
        flat_sizes = [rows * symbols for rows in steps.sizes]
        self._flat_scores = saved.scores.view(-1).split_with_sizes(flat_sizes)

        self._select_rows(batch)

    def _select_rows(self, rows: int) -> None:
        """Narrow the encoded text to the sequences that are still running."""
        self._rows = rows
        self._keys = self._operands.keys[:rows].flatten(0, 1)
        self._values = self._operands.values[:rows]
        self._is_padding = self._settings.is_padding[:rows]

    def step(self, t: int) -> None:
        """Run the cell and the attention for step ``t``."""
        rows = self._settings.steps.sizes[t]
        if rows != self._rows:
            self._select_rows(rows)

        from_input = self._context_matmul(self._previous_context[t]).add_(self._projected[t])
        hidden = self._cell.step(t, from_input, self._hidden_matmul(self._previous_hidden[t]))

        window_size, width = self._location_matrix.shape
        windows = self._windows[t].reshape(window_size, -1).T  # (rows * symbols, 2 * taps)
        flat_activations = torch.addmm(self._keys, windows, self._location_matrix)
        activations = flat_activations.view(rows, -1, width)
        activations.add_(self._query_matmul(hidden)[:, None])
        self._activations[t].copy_(tanh(activations, out=activations))

        torch.mv(flat_activations, self._operands.score_weight, out=self._flat_scores[t])
        weights = self._settings.normalise(self._scores[t], self._is_padding)
        self._context[t].copy_(weights[:, None].bmm(self._values))
        self._weights[t].copy_(weights)
        torch.add(self._previous_cumulative[t], self._weights[t], out=self._cumulative[t])

    def results(self) -> Attended:
        """Return the three states without their initial rows."""
        batch = self._settings.steps.batch
        return Attended(
            hidden=self.saved.cell_hidden[batch:],
            contexts=self.saved.contexts[batch:],
            weights=self._all_weights[batch:],
        )


class _BackwardLoop:
    """The backward pass. ``grad_sum`` and the sums of it lack the factor ``score_weight``."""

    def __init__(self, saved: _Saved, settings: Settings, grad_outputs: Attended) -> None:
        self._saved = saved
        self._steps = settings.steps
        steps = settings.steps
        values = saved.values
        batch, symbols, _ = values.shape
        width, _, taps = saved.location_kernel.shape
        margin = taps // 2
        self._margin = margin

        activations = CellActivations(saved.cell_gates, saved.cell_hidden, saved.cell_inner)
        self._cell = settings.cell_type.backward(steps, settings.noise, activations)
        self._context_backward = PackedMatmul(saved.context_weight.T, batch)
        self._hidden_backward = PackedMatmul(saved.hidden_weight.T, batch)
        self._query_backward = PackedMatmul(saved.query_weight.T, batch)
        flipped_kernel = saved.location_kernel.flip(2).flatten(1) * saved.score_weight[:, None]
        self._location_backward = flipped_kernel.T  # (2 * taps, width)

        # Sums over the steps.
        self._all_grad_keys = values.new_zeros(batch * symbols, width)
        self._all_grad_cumulative = values.new_zeros(batch, symbols)
        self._grad_kernel = values.new_zeros(2 * taps, width)
        self._grad_score_weight = torch.zeros_like(saved.score_weight)

        # Packed tensors, which the loop writes to.
        self._all_grad_queries = saved.contexts.new_empty(steps.frames, width)
        all_grad_hidden = _copy_in_fp32(grad_outputs.hidden)
        self._all_grad_contexts = _copy_in_fp32(grad_outputs.contexts)
        self._all_weights = saved.history[0, batch:, margin : margin + symbols]

        self._all_grad_by_tap = values.new_zeros(2, taps, batch, symbols + 2 * margin)
        """Room for one step's gradient of the history, before it is summed over the taps."""

        # Each step's views.
        slopes = _score_slopes(saved.scores, settings)
        self._slopes = None if slopes is None else steps.split(slopes)
        self._weights = steps.split(self._all_weights)
        self._activations = steps.split(saved.activations)
        self._windows = _location_windows(saved.history, symbols, steps)
        self._grad_hidden = steps.split(all_grad_hidden)
        self._grad_context = steps.split(self._all_grad_contexts)
        self._grad_context_as_row = steps.split(self._all_grad_contexts[:, None])
        self._grad_weights_as_row = steps.split(grad_outputs.weights[:, None])
        self._grad_query = steps.split(self._all_grad_queries)

        # What the next step passes back.
        self._carried_grad_context: Tensor | None = None
        self._carried_grad_hidden: Tensor | None = None
        self._carried_grad_weights: Tensor | None = None

        self._select_rows(steps.sizes[-1])

    def _select_rows(self, rows: int) -> None:
        """Make views of the sequences that have reached the current step."""
        symbols = self._saved.values.shape[1]
        by_tap = self._all_grad_by_tap
        self._rows = rows
        self._transposed_values = self._saved.values[:rows].mT
        self._grad_keys = self._all_grad_keys[: rows * symbols]
        self._grad_cumulative = self._all_grad_cumulative[:rows]
        self._grad_by_tap = by_tap[:, :, :rows, self._margin : self._margin + symbols]
        # Each tap's gradient goes to a shifted place, so their sum runs along a diagonal.
        strides = (by_tap.stride(0), by_tap.stride(1) + 1, by_tap.stride(2), 1)
        self._shifted_grad_by_tap = by_tap.as_strided(self._grad_by_tap.shape, strides)

    def step(self, t: int) -> None:
        """Go back through step ``t``."""
        rows = self._steps.sizes[t]
        if rows != self._rows:
            self._select_rows(rows)
        window_size, width = self._location_backward.shape

        # From the context and the weights to the scores.
        add_to_first_rows(self._grad_context[t], self._carried_grad_context)
        grad_weights = torch.baddbmm(
            self._grad_weights_as_row[t], self._grad_context_as_row[t], self._transposed_values
        )
        grad_weights = grad_weights.view(rows, -1).add_(self._grad_cumulative)
        add_to_first_rows(grad_weights, self._carried_grad_weights)
        grad_scores = torch_compat.softmax_backward(grad_weights, self._weights[t], dim=1)
        if self._slopes is not None:
            grad_scores.mul_(self._slopes[t])

        # Through the tanh, with a row for each symbol of each sequence.
        grad_scores = grad_scores.view(-1, 1)
        activations = self._activations[t].view(-1, width).to(grad_scores.dtype)
        self._grad_score_weight.addmv_(activations.T, grad_scores.view(-1))
        grad_sum = aten.tanh_backward(grad_scores, activations)

        # To the three terms of the sum: the keys, the location and the query.
        self._grad_keys.add_(grad_sum)
        self._grad_kernel.addmm_(self._windows[t].reshape(window_size, -1), grad_sum)
        by_tap = self._grad_by_tap
        by_tap.copy_(self._location_backward.mm(grad_sum.T).view(by_tap.shape))
        self._carried_grad_weights, grad_cumulative = self._shifted_grad_by_tap.sum(1).unbind()
        self._grad_cumulative.add_(grad_cumulative)
        grad_query = self._grad_query[t]
        torch.mul(grad_sum.view(rows, -1, width).sum(1), self._saved.score_weight, out=grad_query)

        # Through the cell.
        grad_hidden = self._grad_hidden[t].add_(self._query_backward(grad_query))
        add_to_first_rows(grad_hidden, self._carried_grad_hidden)
        grad_from_input, grad_from_hidden = self._cell.step(t, grad_hidden)
        self._carried_grad_context = self._context_backward(grad_from_input)
        self._carried_grad_hidden = self._hidden_backward(grad_from_hidden)

    def gradients(self, needs_bias: bool) -> Operands:
        """Compute each operand's gradient, once the loop is over."""
        saved = self._saved
        steps = self._steps
        batch, symbols, _ = saved.values.shape
        grad_projected = self._cell.grad_from_input
        grad_hidden_weight, grad_hidden_bias = self._cell.hidden_gradients(needs_bias)
        grad_context_weight = grad_projected.T @ steps.previous(saved.contexts)
        grad_query_weight = self._all_grad_queries.T @ saved.cell_hidden[batch:]
        grad_keys = self._all_grad_keys.view(batch, symbols, -1) * saved.score_weight
        grad_values = steps.pad(self._all_weights).mT @ steps.pad(self._all_grad_contexts)
        grad_values = grad_values.index_select(0, steps.order)
        grad_kernel = (self._grad_kernel * saved.score_weight).T
        return Operands(
            projected=grad_projected,
            context_weight=grad_context_weight,
            hidden_weight=grad_hidden_weight,
            query_weight=grad_query_weight,
            hidden_bias=grad_hidden_bias,
            keys=grad_keys,
            values=grad_values,
            location_kernel=grad_kernel.reshape(saved.location_kernel.shape),
            score_weight=self._grad_score_weight,
        )


def _copy_in_fp32(gradient: Tensor) -> Tensor:
    return gradient.to(at_least_fp32(gradient.dtype), copy=True)


def _score_slopes(scores: Tensor, settings: Settings) -> Tensor | None:
    """Differentiate what is done to a score before the softmax, unless that is nothing."""
    slopes = (-scores).sigmoid() if settings.sigmoid else None  # of logsigmoid
    if settings.padding == "zero":
        is_real = ~torch.cat([settings.is_padding[:rows] for rows in settings.steps.sizes])
        slopes = is_real.to(scores.dtype) if slopes is None else slopes * is_real
    return slopes
