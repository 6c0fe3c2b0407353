"""Operations and planted faults on which a CPU's rehearsal of half precision and CUDA must agree.

The tests check the rehearsal against these lists, and ``make gpu-check`` checks the lists
against a real GPU. Each probe takes a ``(4, 4)`` tensor in half precision.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn


def whole_lstm(x: torch.Tensor) -> torch.Tensor:
    """Run an ``nn.LSTM``, which on a GPU is a single call of cuDNN."""
    output, _ = nn.LSTM(4, 4, device=x.device)(x.float())
    return output


def _attention(x: torch.Tensor) -> torch.Tensor:
    heads = x.float()[None, None]
    return F.scaled_dot_product_attention(heads, heads, heads)


# From the lists in PyTorch's documentation of CUDA autocast.
FP32_PROBES = [
    lambda x: x.softmax(-1),
    lambda x: x.log_softmax(-1),
    lambda x: x.exp(),
    lambda x: x.log(),
    lambda x: x**2,
    lambda x: x.sum(),
    lambda x: x.sum(1),
    lambda x: x.cumsum(1),
    lambda x: x.norm(),
    lambda x: x.rsqrt(),
    lambda x: 1 / x,
    lambda x: F.softplus(x),
    lambda x: F.layer_norm(x, (4,), x[0].float()),
    lambda x: F.group_norm(x, 2),
    lambda x: F.mse_loss(x, x),
    lambda x: F.cosine_similarity(x, x),
    lambda x: torch.addcmul(x, x, x.float()),
]
"""Probes whose result is fp32 under autocast."""

HALF_PROBES = [
    lambda x: x.float() @ x.float(),
    lambda x: F.linear(x.float(), x.float()),
    lambda x: torch.mv(x.float(), x[0].float()),
    lambda x: F.conv1d(x.float(), x.float()[..., None]),
    lambda x: nn.GRUCell(4, 4, device=x.device)(x.float()),
    lambda x: nn.LSTMCell(4, 4, device=x.device)(x.float())[1],
    whole_lstm,
    _attention,
    lambda x: x.softmax(-1, dtype=x.dtype),
    lambda x: x.sqrt() * x.mean() + x.tanh(),
]
"""Probes whose result is in half precision under autocast."""


class Apply(nn.Module):
    """A module that applies a function, so that the engine can name it and pin it to fp32."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return ``function(x)``."""
        return self.function(x)


FAULTS = {
    "none": lambda: Apply(lambda x: x),
    "overflow": lambda: Apply(lambda x: x * 1e6 * 1e-6),
    "constant": lambda: Apply(lambda x: x.masked_fill(x > 1e4, -1e9)),
    "backward": lambda: Apply(lambda x: x + (x * 0 + 1e-9).sqrt()),
}
"""Makers of modules that are harmless in fp32. In fp16, an activation overflows, a constant is out
of range, or the gradient is not finite."""
