"""Augmenting a padded batch of waveforms on its device, with the draws that the loader made.

``waveform.augmented`` is the reference implementation. The resampling filters are soxr's own. The
noise is read from a fixed stock of the same kinds, so that it depends on the loader's draws alone.
Matmuls here must run in fp32.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.data.features import waveform
from halfstep.data.features.augment import SPEEDS
from halfstep.runtime.cuda.transfer import send_constant

_BLOCK = 160
"""The samples that one row of the resampling matmul makes."""
_STRIDES = [round(speed * _BLOCK) for speed in SPEEDS]
"""At each speed, how far the input moves on for each block."""
_STRIDE_UNIT = math.gcd(*_STRIDES)
_REACH = 96
"""Beyond this many samples to either side, the filters are below 1e-7."""
_WINDOW = max(_STRIDES) + 2 * _REACH

_NOISE_COLOURS = 9
_NOISE_PERIOD = 1 << 18


class Perturbation(NamedTuple):
    """One clip's augmentation. A batch's are the rows of a ``(batch, 5)`` tensor."""

    length: int
    """In samples, after the change of speed."""
    speed_index: int
    noise_gain: float
    """The noise's deviation over the clip's, or 0."""
    noise_colour: int
    noise_offset: int


def suits(device: str | None) -> bool:
    """Return whether a run's device would wait for a loader that augments waveforms by itself."""
    return str(device).startswith("cuda")


def draw(
    length: int, min_samples: int, max_samples: float, speed_index: int | None
) -> Perturbation:
    """Draw what ``waveform.augmented`` would do to a clip of ``length`` samples."""
    speed = waveform.choose_speed(length, min_samples, max_samples, speed_index)
    is_noisy = np.random.random() < waveform.NOISY_SHARE
    return Perturbation(
        length=int(length / speed + 0.5),  # as soxr rounds
        speed_index=SPEEDS.index(speed),
        noise_gain=waveform.draw_noise_gain() if is_noisy else 0.0,
        noise_colour=np.random.randint(_NOISE_COLOURS),
        noise_offset=np.random.randint(_NOISE_PERIOD),
    )


def collate(perturbations: Sequence[Perturbation | None]) -> Tensor | None:
    """Stack the perturbations, if the clips have any. fp32 holds all their integers exactly."""
    if perturbations[0] is None:
        return None
    return torch.tensor(perturbations, dtype=torch.float32)


def source_length(length: int) -> int:
    """Give the most samples that a clip can have had, if it has ``length`` after its change."""
    return math.ceil((length + 1) * max(SPEEDS))


def perturb(waves: Tensor, perturbations: Tensor, length: int, normalise: bool = False) -> Tensor:
    """Turn zero-padded ``(batch, samples)`` into zero-padded ``(batch, length)``.

    With ``normalise``, each clip then gets zero mean and unit variance.
    """
    lengths, speed_indices, _, colours, offsets = perturbations.long()[:, :, None].unbind(1)
    gains = perturbations[:, Perturbation._fields.index("noise_gain"), None]
    times = torch.arange(length, device=waves.device)
    is_padding = times >= lengths

    waves = _resample(waves, speed_indices[:, 0], length).masked_fill(is_padding, 0)
    _, variance = _centred_and_variance(waves, lengths, is_padding)
    noise = _noise_stock(waves.device)[colours, (times + offsets) % _NOISE_PERIOD]
    waves = waves.addcmul(noise, gains * variance.sqrt()).masked_fill_(is_padding, 0)
    if not normalise:
        return waves
    centred, variance = _centred_and_variance(waves, lengths, is_padding)
    return centred * (variance + float(waveform.VARIANCE_EPSILON)).rsqrt()


def _centred_and_variance(
    waves: Tensor, lengths: Tensor, is_padding: Tensor
) -> tuple[Tensor, Tensor]:
    counts = lengths.clamp(min=1)  # a filler row has no samples
    centred = (waves - waves.sum(1, keepdim=True) / counts).masked_fill_(is_padding, 0)
    return centred, centred.square().sum(1, keepdim=True) / counts


def _resample(waves: Tensor, speed_indices: Tensor, length: int) -> Tensor:
    """Change each row's speed, by a polyphase filter that makes a block of samples at a time."""
    filters, strides = _resampler(waves.device)
    blocks = math.ceil(length / _BLOCK)
    padded = F.pad(waves, (_REACH, blocks * max(_STRIDES) + _REACH - waves.shape[1]))
    rows = torch.arange(len(waves), device=waves.device)[:, None]
    starts = torch.arange(blocks, device=waves.device) * strides[speed_indices, None]
    windows = padded.unfold(1, _WINDOW, _STRIDE_UNIT)[rows, starts]
    return (windows @ filters[speed_indices].to(waves.dtype)).flatten(1)[:, :length]


@functools.cache
def _resampler(device: torch.device) -> tuple[Tensor, Tensor]:
    """Give each speed's filters, ``(speeds, window, block)``, and its stride in units.

    The filters are the resampler's response to an impulse at each place of the window.
    """
    blocks_before = 2
    filters = []
    for speed, stride in zip(SPEEDS, _STRIDES, strict=True):
        first = blocks_before * stride - _REACH
        impulses = np.eye(first + 2 * _WINDOW, _WINDOW, -first, dtype=np.float32)
        responses = waveform.at_speed(impulses, speed)
        filters.append(responses[blocks_before * _BLOCK :][:_BLOCK].T)
    strides = torch.tensor(_STRIDES) // _STRIDE_UNIT
    stacked = torch.from_numpy(np.stack(filters))
    return send_constant(stacked, device), send_constant(strides, device)


@functools.cache
def _noise_stock(device: torch.device) -> Tensor:
    """Give ``(colours, period)`` of noise from white to brown, which loops without a seam."""
    generator = np.random.default_rng(0)
    stock = []
    for slope in np.linspace(0, 1, _NOISE_COLOURS).tolist():
        noise = waveform.coloured(generator.uniform(-1, 1, _NOISE_PERIOD), slope)
        stock.append(noise / noise.std())
    return send_constant(torch.from_numpy(np.stack(stock)), device)
