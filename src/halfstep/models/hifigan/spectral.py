"""A generator that works at the frame rate, and ends in an inverse STFT. A CPU can train it.

ConvNeXt blocks, as in Vocos (Siuzdak, 2023), restore the detail that the mel bands have lost. A
network needs days to learn phase, so that comes from ``phase.py``. The network then shapes the
result: it sets each bin's gain, and turns its phase.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.hifigan import phase
from halfstep.models.hifigan.spectra import Analysis
from halfstep.runtime.tf32 import cuda_tf32

_FLOOR = 1e-5
_MAX_LOG_MAGNITUDE = 8.0
_DECONVOLUTION_ROUNDS = 4
_TYPICAL_LOG_MEL = -5.0
_LOG_MEL_SPREAD = 2.5
_INPUT_FRAMES = 3
_BLOCK_FRAMES = 5
_BLOCK_GAIN = 0.3
_SHAPING_KNOTS = 32
_PEAK_WEIGHT = 10.0
_QUIET = 3e-3
"""The least mean magnitude that an error is relative to, or digital silence would dominate."""


@dataclass(frozen=True, kw_only=True)
class SpectralConfig:
    """The sizes of a ``SpectralGenerator``."""

    channels: int = 192
    blocks: int = 6
    rounds: int = 12
    """Of Griffin-Lim."""


class Prediction(NamedTuple):
    """What the network makes of mels, in fp32."""

    log_magnitudes: Tensor
    """``(batch, frames, bins)``"""
    pitch: phase.Pitch
    hidden: Tensor
    """``(batch, frames, channels)``"""


class Block(nn.Module):
    """A ConvNeXt block."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(
            channels, channels, (1, _BLOCK_FRAMES), padding=(0, _BLOCK_FRAMES // 2), groups=channels
        )
        self.norm = nn.LayerNorm(channels)
        self.widen = nn.Linear(channels, 3 * channels)
        self.narrow = nn.Linear(3 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        """Refine ``(batch, frames, channels)``."""
        mixed = self.mix(x[:, None].permute(0, 3, 1, 2))[:, :, 0].mT  # channels last, with no copy
        return x.add(self.narrow(F.gelu(self.widen(self.norm(mixed)))), alpha=_BLOCK_GAIN)


class SpectralGenerator(nn.Module):
    """Turns log-mels into samples. The first sample is at the centre of the first frame."""

    def __init__(self, config: SpectralConfig, analysis: Analysis) -> None:
        super().__init__()
        self.config = config
        bins, bands = analysis.bank.shape
        self.embed = nn.Linear(2 * bands * _INPUT_FRAMES, config.channels)
        self.blocks = nn.Sequential(*(Block(config.channels) for _ in range(config.blocks)))
        self.detail = _zero_linear(config.channels, bins)
        self.harmonics = _zero_linear(config.channels, _SHAPING_KNOTS)
        self.shaping = _zero_linear(config.channels, 2 * _SHAPING_KNOTS)

        self.stft = phase.ShortTimeFourier(analysis.fft, analysis.window, analysis.hop)
        self.pulses = phase.Pulses(
            analysis.sample_rate, analysis.fft, analysis.window, analysis.hop
        )
        self.bank = nn.Buffer(analysis.bank, persistent=False)
        self.spread = nn.Buffer(_spread(analysis.bank), persistent=False)
        self.between_knots = nn.Buffer(_between_knots(bins), persistent=False)

    def forward(self, mels: Tensor) -> Tensor:
        """Turn ``(batch, bands, frames)`` into ``(batch, frames * hop)`` samples, in fp32."""
        return self.synthesise(self.predict(mels))

    def predict(self, mels: Tensor) -> Prediction:
        """Run the network on ``(batch, bands, frames)``."""
        mels = mels.mT.float()
        hidden = self.blocks(self.embed(_inputs(mels)).float())
        detail = self.detail(hidden)
        depth = self.harmonics(hidden)
        with torch.autocast(mels.device.type, enabled=False), cuda_tf32(False):
            rough = self._deconvolve(mels.exp())
            # From the mels alone, so that no rounding in the network makes the pitch jump.
            pitch = self.pulses.pitch(rough)
            comb = torch.cos(2 * math.pi / pitch.hertz * self.pulses.bin_hz)
            log_magnitudes = rough.log() + detail + comb * (depth.float() @ self.between_knots)
            return Prediction(log_magnitudes.clamp(max=_MAX_LOG_MAGNITUDE), pitch, hidden)

    def synthesise(self, prediction: Prediction) -> Tensor:
        """Give the ``(batch, frames * hop)`` samples of a prediction."""
        knots = self.shaping(prediction.hidden).unflatten(2, (2, -1))
        frames = knots.shape[1]
        with torch.autocast(knots.device.type, enabled=False):
            with torch.no_grad():
                pulses = _phasor(self.pulses(prediction.pitch, prediction.log_magnitudes))
                magnitudes = prediction.log_magnitudes.exp()
                refined = phase.refine(self.stft, magnitudes, pulses, self.config.rounds)
            log_gain, turn = (knots.float() @ self.between_knots).unbind(2)
            level = (prediction.log_magnitudes + log_gain.tanh()).exp()
            signal = self.stft.inverse(level * _phasor(turn) * refined, self.stft.gains(frames))
        return signal.narrow(1, len(self.stft.taper) // 2, frames * self.stft.hop)

    def magnitude_loss(self, prediction: Prediction, signal: Tensor) -> Tensor:
        """Give the mean distance to the magnitudes of a recording, as ``self.stft`` takes it."""
        with torch.autocast(signal.device.type, enabled=False):
            logs = prediction.log_magnitudes
            target = self.stft(signal.float(), logs.shape[1]).abs() + _FLOOR
            everywhere = (logs - target.log()).abs().mean()
            # Logarithms weigh a valley as they do a harmonic, which is what one hears.
            squares = ((logs / 2).exp() - target.sqrt()).square().mean((1, 2))
            at_peaks = (squares / target.mean((1, 2)).clamp(min=_QUIET)).mean()
            loss: Tensor = everywhere + _PEAK_WEIGHT * at_peaks
            return loss

    def _deconvolve(self, mels: Tensor) -> Tensor:
        """Find positive ``(batch, frames, bins)`` that about give these mels (Richardson-Lucy)."""
        magnitudes = (mels / self.bank.sum(0)) @ self.spread
        for _ in range(_DECONVOLUTION_ROUNDS):
            magnitudes = magnitudes * ((mels / (magnitudes @ self.bank)) @ self.spread)
        return magnitudes.clamp(min=_FLOOR)


def _inputs(mels: Tensor) -> Tensor:
    """Give each frame's level and its ripple across the bands, beside those of its neighbours."""
    smooth = F.avg_pool1d(mels, 5, stride=1, padding=2, count_include_pad=False)
    features = torch.cat([(mels - _TYPICAL_LOG_MEL) / _LOG_MEL_SPREAD, 2 * (mels - smooth)], 2)
    margin = _INPUT_FRAMES // 2
    return F.pad(features, (0, 0, margin, margin)).unfold(1, _INPUT_FRAMES, 1).flatten(2)


def _phasor(angles: Tensor) -> Tensor:
    return torch.complex(angles.cos(), angles.sin())


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _spread(bank: Tensor) -> Tensor:
    """Give ``(bands, bins)``: each bin's share in each band. One outside all takes the nearest."""
    bins, bands = bank.shape
    is_low = torch.arange(bins) < bank[:, bands // 2].argmax()
    nearest = F.one_hot(torch.where(is_low, 0, bands - 1), bands)
    coverage = bank.sum(1, keepdim=True)
    return torch.where(coverage > 0, bank / coverage, nearest).T.contiguous()


def _between_knots(bins: int) -> Tensor:
    """Give ``(knots, bins)`` that interpolate linearly, with more knots at low frequencies."""
    places = torch.linspace(0, 1, bins).sqrt() * (_SHAPING_KNOTS - 1)
    return (1 - (places - torch.arange(_SHAPING_KNOTS)[:, None]).abs()).clamp(min=0)
