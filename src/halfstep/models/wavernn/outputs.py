"""What WaveRNN predicts of a sample: one of 2^bits classes, or a mixture of logistics.

A *label* is a sample's class, from 0 to ``2^bits - 1``.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.dtypes import at_least_fp32

MIXTURE_OUTPUTS = 30
"""The logits, the means and the log-scales of ten components."""
MIXTURE_BITS = 16

_MIN_LOG_SCALE = math.log(1e-14)
_MAX_LOG_SCALE = 20
_HALF_BIN = 1 / (2**MIXTURE_BITS - 1)
_EDGE = 0.999
"""A sample beyond this gets the whole tail of the distribution."""


def _last_label(bits: int) -> int:
    return (1 << bits) - 1


def quantise(samples: Tensor, bits: int, mu_law: bool) -> Tensor:
    """Turn samples in [-1, 1] into labels."""
    mu = _last_label(bits)
    if mu_law:
        companded = samples.sign() * torch.log1p(mu * samples.abs()) / math.log1p(mu)
        return ((companded + 1) * (mu / 2) + 0.5).long()
    return ((samples + 1) * (mu / 2)).long()


def labels_to_values(labels: Tensor, bits: int) -> Tensor:
    """Spread labels evenly over [-1, 1]. Those made with mu-law are then still companded."""
    return labels * (2 / _last_label(bits)) - 1


def expand_mu_law(values: Tensor, bits: int) -> Tensor:
    """Turn companded values in [-1, 1] back into samples."""
    mu = _last_label(bits)
    return values.sign() * torch.expm1(values.abs() * math.log1p(mu)) / mu


def mixture_nll(outputs: Tensor, targets: Tensor) -> Tensor:
    """Compute the negative log-likelihood of ``targets (...)`` under ``outputs (..., 30)``.

    It is in the dtype of ``targets``, at least fp32. A bin's probability is a difference of two
    sigmoids that are nearly equal. Written as ``sigmoid(a) sigmoid(-b) (1 - exp(b - a))``, it loses
    no digits and needs no special cases.
    """
    with torch.autocast(outputs.device.type, enabled=False):
        logits, means, log_scales = outputs.to(targets.dtype).chunk(3, -1)
        inverse_scales = torch.exp(-log_scales.clamp(_MIN_LOG_SCALE, _MAX_LOG_SCALE))
        targets = targets[..., None]
        centre = (targets - means) * inverse_scales
        half_bin = _HALF_BIN * inverse_scales
        below_top = F.logsigmoid(centre + half_bin)
        above_bottom = F.logsigmoid(half_bin - centre)
        inside = below_top + above_bottom + torch.log(-torch.expm1(-2 * half_bin))
        is_lowest = targets < -_EDGE
        is_highest = targets > _EDGE
        log_probs = torch.where(is_lowest, below_top, torch.where(is_highest, above_bottom, inside))
        return -(log_probs + logits.log_softmax(-1)).logsumexp(-1)


def draw_class(logits: Tensor, uniform: Tensor) -> Tensor:
    """Draw values in [-1, 1] from ``logits (rows, classes)``, with uniform noise ``(rows, 1)``."""
    last_class = logits.shape[1] - 1
    labels = torch.searchsorted(logits.softmax(1).cumsum(1), uniform).clamp_(max=last_class)
    return labels.to(at_least_fp32(logits.dtype)) * (2 / last_class) - 1


def draw_mixture(outputs: Tensor, uniform: Tensor, logistic: Tensor) -> Tensor:
    """Draw values in [-1, 1] from ``outputs (rows, 30)``.

    The noise is ``(rows, 1)``: ``uniform`` chooses the component, and ``logistic`` the value in it.
    """
    logits, means, log_scales = outputs.chunk(3, 1)
    last_component = means.shape[1] - 1
    components = torch.searchsorted(logits.softmax(1).cumsum(1), uniform).clamp_(max=last_component)
    return torch.addcmul(means, log_scales.exp(), logistic).gather(1, components).clamp_(-1, 1)
