"""The stochastic duration predictor: a flow over each symbol's log duration and one more channel.

Durations are whole numbers of frames, and a flow needs a continuous variable of two channels. So
training draws a fraction to subtract, and the second channel, from a posterior that is a flow too.
The splines, logarithms and sums are computed in fp32. Only the convolutions follow autocast.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.vits.config import VitsConfig
from halfstep.models.vits.layers import ChannelNorm, Flip, Fp32Conv, standard_normal
from halfstep.models.vits.splines import BINS, Spline
from halfstep.ops.dropout import Dropout
from halfstep.ops.dtypes import at_least_fp32

_KERNEL = 3
_LAYERS = 3
_SHORTEST_DURATION = 1e-5
_LOG_TWO_PI = math.log(2 * math.pi)


class SeparableConvs(nn.Module):
    """Residual blocks of a dilated depthwise convolution and a pointwise one."""

    fixed_dropout = ("dropout",)

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        dilations = [_KERNEL**layer for layer in range(_LAYERS)]
        self.convs_sep = nn.ModuleList(
            nn.Conv1d(width, width, _KERNEL, groups=width, dilation=dilation, padding=dilation)
            for dilation in dilations
        )
        self.convs_1x1 = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in dilations)
        self.norms_1 = nn.ModuleList(ChannelNorm(width) for _ in dilations)
        self.norms_2 = nn.ModuleList(ChannelNorm(width) for _ in dilations)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Transform ``(batch, width, symbols)``."""
        if self.training:
            # At this size, the casts to half precision cost more than its matmuls save.
            with torch.autocast(x.device.type, enabled=False):
                steps = x.mT.contiguous().to(at_least_fp32(x.dtype))
                return self._channels_last(steps, mask.mT).mT
        for depthwise, first_norm, pointwise, second_norm in zip(
            self.convs_sep, self.norms_1, self.convs_1x1, self.norms_2, strict=True
        ):
            hidden = F.gelu(first_norm(depthwise(x * mask)))
            x = x + self.dropout(F.gelu(second_norm(pointwise(hidden))))
        return x * mask

    def _channels_last(self, x: Tensor, mask: Tensor) -> Tensor:
        """Do the same to ``(batch, symbols, width)``, whose backward pass is much faster."""
        for depthwise, first_norm, pointwise, second_norm in zip(
            self.convs_sep, self.norms_1, self.convs_1x1, self.norms_2, strict=True
        ):
            hidden = F.gelu(_normalised(_three_taps(x * mask, depthwise), first_norm))
            assert isinstance(pointwise, nn.Conv1d)
            hidden = F.linear(hidden, pointwise.weight[:, :, 0], pointwise.bias)
            x = x + self.dropout(F.gelu(_normalised(hidden, second_norm)))
        return x * mask


def _three_taps(x: Tensor, depthwise: Any) -> Tensor:
    """Apply a depthwise convolution to ``(batch, symbols, width)``, as a sum of shifted copies."""
    [dilation] = depthwise.dilation
    padded = F.pad(x, (0, 0, dilation, dilation))
    before, centre, after = depthwise.weight[:, 0].T.contiguous()
    total = torch.addcmul(depthwise.bias, x, centre)
    total = torch.addcmul(total, padded[:, : x.shape[1]], before)
    return torch.addcmul(total, padded[:, 2 * dilation :], after)


def _normalised(x: Tensor, norm: Any) -> Tensor:
    """Apply a ``ChannelNorm`` along the last axis."""
    return F.layer_norm(x, norm.gamma.shape, norm.gamma, norm.beta)


class Affine(nn.Module):
    """Scales and shifts each of the two channels."""

    def __init__(self) -> None:
        super().__init__()
        self.m = nn.Parameter(torch.zeros(2, 1))
        self.logs = nn.Parameter(torch.zeros(2, 1))

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the result, and each row's log determinant."""
        return (self.m + self.logs.exp() * x) * mask, _total(self.logs, mask)

    def inverse(self, y: Tensor, mask: Tensor) -> Tensor:
        """Undo ``forward``."""
        return (y - self.m) * torch.exp(-self.logs) * mask


class SplineCoupling(nn.Module):
    """Sends the second channel through splines that are predicted from the first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = math.sqrt(width)
        self.pre = Fp32Conv(1, width)
        self.convs = SeparableConvs(width)
        self.proj = Fp32Conv(width, 3 * BINS - 1, zeros=True)

    def forward(self, x: Tensor, mask: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Transform ``(batch, 2, symbols)``. Return the result, and each row's log determinant."""
        kept = x[:, :1]
        changed, log_derivative = self._spline(kept, mask, context).transform(x[:, 1])
        y = torch.cat([kept, changed.unsqueeze(1)], dim=1)
        return y * mask, _total(log_derivative.unsqueeze(1), mask)

    def inverse(self, y: Tensor, mask: Tensor, context: Tensor) -> Tensor:
        """Undo ``forward``."""
        kept = y[:, :1]
        changed = self._spline(kept, mask, context).inverse(y[:, 1])
        return torch.cat([kept, changed.unsqueeze(1)], dim=1) * mask

    def _spline(self, kept: Tensor, mask: Tensor, context: Tensor) -> Spline:
        hidden = self.convs(self.pre(kept) + context, mask)
        parameters = (self.proj(hidden) * mask).transpose(1, 2)
        widths, heights, slopes = parameters.split([BINS, BINS, BINS - 1], dim=2)
        return Spline(widths / self.scale, heights / self.scale, slopes)


def _flow_layers(config: VitsConfig) -> nn.ModuleList:
    """Make an ``Affine``, and then couplings that each have a ``Flip`` behind them."""
    layers = nn.ModuleList([Affine()])
    for _ in range(config.duration_flows):
        layers.extend([SplineCoupling(config.duration_width), Flip()])
    return layers


def _apply_flow(
    layers: nn.ModuleList, x: Tensor, mask: Tensor, context: Tensor
) -> tuple[Tensor, Tensor]:
    """Send ``x`` through ``_flow_layers``. Return the result, and each row's log determinant."""
    affine, *others = layers
    x, log_determinant = affine(x, mask)
    for coupling, flip in zip(others[::2], others[1::2], strict=True):
        x, added = coupling(x, mask, context)
        x = flip(x)
        log_determinant = log_determinant + added
    return x, log_determinant


class DurationPredictor(nn.Module):
    """A distribution over the symbols' durations. Only training uses the ``post_`` modules."""

    def __init__(self, config: VitsConfig) -> None:
        super().__init__()
        width = config.duration_width
        self.pre = nn.Conv1d(config.width, width, 1)
        self.cond = nn.Conv1d(config.speaker_width, width, 1) if config.speaker_width else None
        self.convs = SeparableConvs(width, config.duration_dropout)
        self.proj = nn.Conv1d(width, width, 1)
        self.flows = _flow_layers(config)
        self.post_pre = Fp32Conv(1, width)
        self.post_convs = SeparableConvs(width, config.duration_dropout)
        self.post_proj = nn.Conv1d(width, width, 1)
        self.post_flows = _flow_layers(config)

    def forward(
        self,
        hidden: Tensor,
        mask: Tensor,
        durations: Tensor,
        speaker: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        """Return an upper bound on each row's negative log-likelihood, summed over its symbols.

        Args:
            hidden: The text encoder's ``(batch, width, symbols)`` states, which get no gradient.
            mask: ``(batch, 1, symbols)``.
            durations: ``(batch, 1, symbols)``, in frames.
            speaker: ``(batch, speaker width, 1)``, which gets no gradient either.
            noise: ``(batch, 2, symbols)`` of a standard normal. By default it is drawn here.
        """
        context = self._context(hidden, mask, speaker)
        durations = durations.to(mask.dtype) * mask
        if noise is None:
            noise = standard_normal(mask.expand(-1, 2, -1))
        fraction, extra, log_posterior = self._draw_posterior(context, mask, durations, noise)

        log_durations = (durations - fraction).clamp(min=_SHORTEST_DURATION).log() * mask
        x = torch.cat([log_durations, extra], dim=1)
        noise, log_determinant = _apply_flow(self.flows, x, mask, context)
        log_likelihood = _log_normal(noise, mask) + log_determinant - _total(log_durations, mask)
        return log_posterior - log_likelihood

    def sample(
        self,
        hidden: Tensor,
        mask: Tensor,
        speaker: Tensor | None,
        noise_scale: float | Tensor,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw the logarithms of the durations, ``(batch, 1, symbols)``."""
        noise = standard_normal(mask.expand(-1, 2, -1), generator)
        return self.from_noise(hidden, mask, speaker, noise * noise_scale)

    def from_noise(
        self, hidden: Tensor, mask: Tensor, speaker: Tensor | None, noise: Tensor
    ) -> Tensor:
        """Turn ``(batch, 2, symbols)`` noise into the logarithms of the durations."""
        context = self._context(hidden, mask, speaker)
        x = noise * mask
        affine, *others = self.flows
        # The first coupling changes only the channel that is dropped, so it is not undone.
        for coupling in reversed(others[2::2]):
            x = coupling.inverse(x.flip(1), mask, context)  # type: ignore[operator]
        log_durations: Tensor = affine.inverse(x.flip(1), mask)[:, :1]  # type: ignore[operator]
        return log_durations

    def _context(self, hidden: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        x = self.pre(hidden.detach())
        if self.cond is not None and speaker is not None:
            x = x + self.cond(speaker.detach())
        context: Tensor = self.proj(self.convs(x, mask)) * mask
        return context

    def _draw_posterior(
        self, context: Tensor, mask: Tensor, durations: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Draw the fractions and the second channel. Also return each row's log density."""
        encoded = self.post_proj(self.post_convs(self.post_pre(durations), mask)) * mask
        noise = noise * mask
        drawn, log_determinant = _apply_flow(self.post_flows, noise, mask, context + encoded)
        logit, extra = drawn.chunk(2, dim=1)
        log_sigmoid_slope = _total(F.logsigmoid(logit) + F.logsigmoid(-logit), mask)
        log_density = _log_normal(noise, mask) - log_determinant - log_sigmoid_slope
        return logit.sigmoid() * mask, extra, log_density


def _log_normal(x: Tensor, mask: Tensor) -> Tensor:
    return _total(-0.5 * (_LOG_TWO_PI + x**2), mask)


def _total(x: Tensor, mask: Tensor) -> Tensor:
    """Sum each row over its channels and its real symbols."""
    return (x * mask).sum(dim=(1, 2))
