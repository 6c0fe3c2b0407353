"""What WaveRNN predicts of a sample: one of 2^bits classes, or a mixture of logistics."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MIXTURE_OUTPUTS = 30
MIXTURE_BITS = 16

_MIN_LOG_SCALE = math.log(1e-14)
_HALF_BIN = 1 / (2**MIXTURE_BITS - 1)


def quantised(samples: Tensor, bits: int, mu_law: bool) -> Tensor:
    """Samples in [-1, 1] as labels."""
    top = (1 << bits) - 1
    if mu_law:
        squeezed = samples.sign() * torch.log1p(top * samples.abs()) / math.log1p(top)
        return ((squeezed + 1) * (top / 2) + 0.5).long()
    return ((samples + 1) * (top / 2)).long()


def as_input(labels: Tensor, bits: int) -> Tensor:
    """Labels in [-1, 1], still companded."""
    return labels * (2 / ((1 << bits) - 1)) - 1


def expanded(values: Tensor, bits: int) -> Tensor:
    """The inverse of mu-law."""
    top = (1 << bits) - 1
    return values.sign() * torch.expm1(values.abs() * math.log1p(top)) / top


def mixture_nll(outputs: Tensor, targets: Tensor) -> Tensor:
    """``(..., 30)`` and ``(...)`` to ``(...)``, in at least fp32.

    A bin's probability is a difference of two sigmoids that are nearly equal. As a product,
    sigmoid(a) sigmoid(-b) (1 - exp(b - a)), it loses no digits and needs no special cases.
    """
    with torch.autocast(outputs.device.type, enabled=False):
        logits, means, log_scales = outputs.to(targets.dtype).chunk(3, -1)
        inverse, targets = torch.exp(-log_scales.clamp(_MIN_LOG_SCALE, 20)), targets[..., None]
        centre, half = (targets - means) * inverse, _HALF_BIN * inverse
        below, above = F.logsigmoid(centre + half), F.logsigmoid(half - centre)
        inside = below + above + torch.log(-torch.expm1(-2 * half))
        values = torch.where(targets < -0.999, below, torch.where(targets > 0.999, above, inside))
        return -(values + logits.log_softmax(-1)).logsumexp(-1)


def draw_class(logits: Tensor, uniform: Tensor) -> Tensor:
    """``(rows, classes)`` and ``(rows, 1)`` to values in [-1, 1]."""
    top = logits.shape[1] - 1
    labels = torch.searchsorted(logits.softmax(1).cumsum(1), uniform).clamp_(max=top)
    return labels * (2 / top) - 1


def draw_mixture(outputs: Tensor, uniform: Tensor, logistic: Tensor) -> Tensor:
    """With ``(rows, 1)`` draws that choose the component, and the value within it."""
    logits, means, log_scales = outputs.chunk(3, 1)
    chosen = torch.searchsorted(logits.softmax(1).cumsum(1), uniform).clamp_(max=means.shape[1] - 1)
    return torch.addcmul(means, log_scales.exp(), logistic).gather(1, chosen).clamp_(-1, 1)
