"""Location-sensitive attention, a step at a time: the twin of ``attending``, and what speaks."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.runtime.cuda.transfer import send

HISTORY = ("previous", "cumulative")

Padding = Literal["masked", "zero", "ignored"]


@dataclass(frozen=True)
class Memory:
    """The encoded text."""

    values: Tensor
    """``(batch, symbols, width)``"""
    keys: Tensor
    """``(batch, symbols, attention width)``"""
    is_padding: Tensor


class Attention(nn.Module):
    """``history`` names the earlier weights that the location filters see, in their order.

    ``padding`` is what a padded symbol's score becomes: minus infinity, 0, or what it is.
    With ``sigmoid``, the weights are normalised sigmoids instead of a softmax.
    """

    def __init__(
        self,
        query: int,
        memory: int,
        width: int,
        filters: int,
        kernel: int,
        history: tuple[str, ...] = HISTORY,
        biased: tuple[str, ...] = (),
        padding: Padding = "masked",
        sigmoid: bool = False,
    ) -> None:
        super().__init__()
        self.history, self.padding, self.sigmoid = history, padding, sigmoid
        self.query = nn.Linear(query, width, bias="query" in biased)
        self.key = nn.Linear(memory, width, bias=False)
        self.score = nn.Linear(width, 1, bias=False)
        if history:
            has_bias = "filters" in biased
            self.filters = nn.Conv1d(len(history), filters, kernel, 1, kernel // 2, bias=has_bias)
            self.location = nn.Linear(filters, width, bias="location" in biased)

    def remember(self, values: Tensor, lengths: list[int]) -> Memory:
        is_padding = torch.arange(values.shape[1]) >= torch.tensor(lengths)[:, None]
        return Memory(values, self.key(values), send(is_padding, values.device))

    def forward(
        self, query: Tensor, memory: Memory, previous: Tensor, cumulative: Tensor
    ) -> Tensor:
        """The weights, ``(batch, symbols)``."""
        x = memory.keys + self.query(query)[:, None]
        if self.history:
            seen = [previous if name == "previous" else cumulative for name in self.history]
            x = x + self.location(self.filters(torch.stack(seen, 1)).mT)
        return self.weights(self.score(x.tanh())[..., 0], memory.is_padding)

    def weights(self, scores: Tensor, is_padding: Tensor) -> Tensor:
        scores = F.logsigmoid(scores) if self.sigmoid else scores
        if self.padding != "ignored":
            scores = scores.masked_fill(is_padding, -math.inf if self.padding == "masked" else 0)
        return scores.softmax(-1)

    def folded(self) -> tuple[Tensor, Tensor]:
        """The two location layers as one kernel, ``(width, 2, taps)``, and all biases as one."""
        weight = self.query.weight
        kernel, bias = weight.new_zeros(len(weight), 2, 1), weight.new_zeros(len(weight))
        if self.query.bias is not None:
            bias = bias + self.query.bias
        if self.history:
            both = torch.tensordot(self.location.weight, self.filters.weight, 1)
            seen = dict(zip(self.history, both.unbind(1), strict=True))
            kernel = torch.stack([seen.get(n, torch.zeros_like(both[:, 0])) for n in HISTORY], 1)
            inner = both.new_zeros(self.filters.out_channels)
            bias = bias + self.location(inner if self.filters.bias is None else self.filters.bias)
        return kernel, bias
