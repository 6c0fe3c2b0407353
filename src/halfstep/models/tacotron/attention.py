"""Location-sensitive attention (Chorowski et al., 2015), in the variants that Tacotrons use."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.tacotron.layouts import PaddedSteps
from halfstep.ops.attention_rnn import packed
from halfstep.ops.attention_rnn.operands import Attended, Operands, Padding, Settings
from halfstep.ops.lengths import Lengths, lengths_on
from halfstep.ops.recurrent.cells import StateNoise
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import PackedSteps
from halfstep.runtime.autocast import to_autocast_dtype
from halfstep.runtime.cuda.kernels import TRITON

_FULL_HISTORY = ("previous", "cumulative")


@dataclass(frozen=True)
class Memory:
    """The encoded text."""

    values: Tensor
    """``(batch, symbols, memory width)``"""
    keys: Tensor
    """``(batch, symbols, attention width)``"""
    is_padding: Tensor
    """``(batch, symbols)``"""
    is_filler: Tensor | None = None
    """``(symbols,)``: what a fixed shape adds after the longest text. It never gets a weight."""


class Attention(nn.Module):
    """Additive attention that also sees, through a convolution, where it has attended so far.

    ``forward`` is one step. It is the reference implementation, and what speaking uses. ``unroll``
    runs all steps of teacher forcing, together with the recurrent cell that makes the queries.

    ``history`` names the earlier weights that the location filters see, in their order, and
    ``biased`` the layers that have a bias. ``padding`` is what a padded symbol's score becomes:
    minus infinity, 0, or what it is. With ``sigmoid``, the weights are normalised sigmoids instead
    of a softmax.
    """

    def __init__(
        self,
        query_width: int,
        memory_width: int,
        width: int,
        filters: int,
        taps: int,
        history: tuple[str, ...] = _FULL_HISTORY,
        biased: tuple[str, ...] = (),
        padding: Padding = "masked",
        sigmoid: bool = False,
    ) -> None:
        super().__init__()
        self.history = history
        self.padding = padding
        self.sigmoid = sigmoid
        self.query = nn.Linear(query_width, width, bias="query" in biased)
        self.key = nn.Linear(memory_width, width, bias=False)
        self.score = nn.Linear(width, 1, bias=False)
        if history:
            self.filters = nn.Conv1d(
                len(history), filters, taps, padding=taps // 2, bias="filters" in biased
            )
            self.location = nn.Linear(filters, width, bias="location" in biased)

    def make_memory(self, values: Tensor, lengths: Lengths) -> Memory:
        """Prepare the encoder's output, ``(batch, symbols, memory width)``, to be attended to."""
        # A row of filler attends to its first symbol, since a softmax over nothing is NaN.
        ends = lengths_on(values.device, lengths).clamp(min=1)[:, None]
        is_padding = torch.arange(values.shape[1], device=values.device) >= ends
        is_filler = is_padding.all(0) if isinstance(lengths, Tensor) else None
        return Memory(values, self.key(values), is_padding, is_filler)

    def forward(
        self, query: Tensor, memory: Memory, previous: Tensor, cumulative: Tensor
    ) -> Tensor:
        """Compute a step's weights from the last ones and the sum, all ``(batch, symbols)``."""
        x = memory.keys + self.query(query)[:, None]
        if self.history:
            history = [previous if name == "previous" else cumulative for name in self.history]
            x = x + self.location(self.filters(torch.stack(history, 1)).mT)
        scores = self.score(x.tanh())[..., 0]
        return self.weights(scores, memory.is_padding, memory.is_filler)

    def weights(self, scores: Tensor, is_padding: Tensor, is_filler: Tensor | None) -> Tensor:
        """Normalise ``scores (batch, symbols)`` into attention weights."""
        if self.sigmoid:
            scores = F.logsigmoid(scores)
        if self.padding == "masked":
            scores = scores.masked_fill(is_padding, -math.inf)
        elif self.padding == "zero":
            scores = scores.masked_fill(is_padding, 0)
        if self.padding != "masked" and is_filler is not None:
            scores = scores.masked_fill(is_filler, -math.inf)
        return scores.softmax(-1)

    def unroll(
        self,
        cell: Weights,
        inputs: Tensor,
        memory: Memory,
        steps: PackedSteps,
        noise: StateNoise | None,
        context_first: bool,
    ) -> Attended:
        """Run a cell and this attention over packed ``inputs (frames, input width)``.

        The cell reads its input and the last context side by side, in the order given.
        """
        input_width = inputs.shape[1]
        memory_width = memory.values.shape[2]
        if context_first:
            context_weight, input_weight = cell.input_weight.split([memory_width, input_width], 1)
        else:
            input_weight, context_weight = cell.input_weight.split([input_width, memory_width], 1)
        projected = F.linear(inputs, input_weight, cell.input_bias)
        projected, context_weight, hidden_weight, query_weight = to_autocast_dtype(
            projected, context_weight, cell.hidden_weight, self.query.weight
        )

        with torch.autocast(inputs.device.type, enabled=False):
            location_kernel, bias = self._fold_layers()
            keys = memory.keys.index_select(0, steps.order).to(location_kernel)
            values = memory.values.index_select(0, steps.order).to(location_kernel)
            settings = Settings(
                cell_type=cell.cell_type,
                steps=steps,
                noise=noise,
                is_padding=memory.is_padding[steps.order],
                normalise=partial(self.weights, is_filler=memory.is_filler),
                padding=self.padding,
                sigmoid=self.sigmoid,
            )
            operands = Operands(
                projected=projected,
                context_weight=context_weight,
                hidden_weight=hidden_weight,
                query_weight=query_weight,
                hidden_bias=cell.hidden_bias,
                score_weight=self.score.weight[0],
                keys=keys + bias,
                values=values,
                location_kernel=location_kernel,
            )
            if isinstance(steps, PaddedSteps) and keys.dtype == torch.float32 and TRITON.is_on:
                from halfstep.ops.attention_rnn import fused

                return fused.attend(operands, settings)
            return packed.attend(operands, settings)

    def _fold_layers(self) -> tuple[Tensor, Tensor]:
        """Fold the location layers into a kernel ``(width, 2, taps)``, and all biases into one."""
        width = self.query.out_features
        kernel = self.score.weight.new_zeros(width, len(_FULL_HISTORY), 1)
        bias = self.score.weight.new_zeros(width)
        if self.query.bias is not None:
            bias = bias + self.query.bias
        if not self.history:
            return kernel, bias

        folded = torch.tensordot(self.location.weight, self.filters.weight, 1)
        kernels = dict(zip(self.history, folded.unbind(1), strict=True))
        unseen = torch.zeros_like(folded[:, 0])
        kernel = torch.stack([kernels.get(name, unseen) for name in _FULL_HISTORY], 1)
        filter_bias: Tensor | None = self.filters.bias
        if filter_bias is None:
            filter_bias = folded.new_zeros(self.filters.out_channels)
        return kernel, bias + self.location(filter_bias)
