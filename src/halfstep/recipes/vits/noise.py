"""Normal noise that is a hash of a clip's seed and of the place in it.

A generator's would depend on the batch's shape. This is the same however a batch is padded, so a
pass in fixed shapes can be checked against the plain one.
"""

import math
from enum import IntEnum

import torch
from torch import Tensor

_WORD = (1 << 32) - 1
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
"""Odd, and below 2 ** 31, so that a product with a word fits in 63 bits."""
_FRACTION_BITS = 23
_PLACE_BITS = 20
_CHANNEL_BITS = 10


class Stream(IntEnum):
    """The independent kinds of noise that a clip needs."""

    LATENTS = 0
    DURATIONS = 1
    DURATION_POSTERIOR = 2


def draw_seeds(rows: Tensor) -> Tensor:
    """Draw a seed for each row, on its device. A pass does so first, before any dropout."""
    return torch.randint(_WORD, (len(rows),), device=rows.device)


def normal(seeds: Tensor, stream: Stream, channels: int, length: int) -> Tensor:
    """Give ``(batch, channels, length)`` of a standard normal in fp32, for ``(batch,)`` seeds."""
    rows = torch.arange(channels, device=seeds.device) + (int(stream) << _CHANNEL_BITS)
    places = rows[:, None] * (1 << _PLACE_BITS) + torch.arange(length, device=seeds.device)
    words = _mixed(_mixed(places) ^ seeds[:, None, None])
    fractions = (words >> (32 - _FRACTION_BITS)).float() + 0.5
    uniform = fractions * 2 ** (1 - _FRACTION_BITS) - 1  # strictly between -1 and 1
    normal: Tensor = uniform.erfinv() * math.sqrt(2)
    return normal


def _mixed(words: Tensor) -> Tensor:
    """Permute the 32-bit numbers so that each bit of the result depends on all that went in."""
    for multiplier in _MULTIPLIERS:
        words = ((words ^ (words >> 16)) * multiplier) & _WORD
    return words ^ (words >> 15)
