"""A Conformer and its filterbank for one recording, in plain operators that can be traced."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.data.features import filterbank as kaldi
from halfstep.data.features.filterbank import Filterbank
from halfstep.models.conformer import (
    Attention,
    Block,
    Conformer,
    Convolution,
    FeedForward,
    relative_positions,
)
from halfstep.models.subsampling import MIN_FRAMES
from halfstep.recipes.conformer.backbone import WINDOW_SECONDS
from halfstep.recipes.conformer.clips import DYNAMIC_RANGE, SUBSAMPLING, TYPICAL_DEVIATION
from halfstep.recipes.exporting.onnx.capability import (
    CONTEXT_SECONDS,
    Network,
    OnnxModel,
    Windows,
    at_least,
    length_of,
    steps_to,
)
from halfstep.recipes.exporting.onnx.spectra import LogMels

_SHERPAS_FILTERBANK = Filterbank(
    sample_rate=16000,
    low_hz=20.0,
    high_hz=7600.0,
    window_samples=400,
    hop_samples=160,
    preemphasis=0.97,
)
"""What sherpa-onnx computes for icefall's models, with any number of bands."""


def onnx_model(conformer: Conformer, filterbank: Filterbank) -> OnnxModel:
    """Give the filterbank as one network, and its normalisation with the Conformer as another."""
    head = nn.Sequential(conformer.head, nn.LogSoftmax(1))
    return _model(_PlainConformer(conformer, head), filterbank, "log_probs", "from_zipformer_ctc")


def encoder_model(conformer: Conformer, filterbank: Filterbank, head: nn.Module) -> OnnxModel:
    """Do as ``onnx_model`` does for a transducer, whose ``head`` gives the joiner's input."""
    return _model(_PlainConformer(conformer, head), filterbank, "encoded", "from_transducer")


def _model(
    network: nn.Module,
    filterbank: Filterbank,
    gives: Literal["log_probs", "encoded"],
    sherpa_loader: str,
) -> OnnxModel:
    second = round(filterbank.frames_per_second)
    size = int(WINDOW_SECONDS * second)
    context = CONTEXT_SECONDS * second
    hop = filterbank.hop_samples
    is_sherpas = filterbank == replace(_SHERPAS_FILTERBANK, bands=filterbank.bands)
    return OnnxModel(
        sample_rate=filterbank.sample_rate,
        features=Network(
            module=_Filterbank(filterbank),
            example=torch.zeros(filterbank.sample_rate),
            takes="samples",
            gives="features",
            windows=Windows(stride=hop, size=size * hop, context=context * hop),
        ),
        network=Network(
            module=network,
            example=torch.zeros(second, filterbank.bands),
            takes="features",
            gives=gives,
            windows=Windows(stride=SUBSAMPLING, size=size, context=context),
        ),
        sherpa_loader=sherpa_loader if is_sherpas else None,
        sherpa_settings={"feature_dim": filterbank.bands},
        why_not_sherpa=None if is_sherpas else "it computes another filterbank",
    )


class _Filterbank(nn.Module):
    """Computes what ``Filterbank`` does."""

    def __init__(self, settings: Filterbank) -> None:
        super().__init__()
        self.window = settings.window_samples
        self.hop = settings.hop_samples
        impulses = settings.windowed(np.eye(self.window, dtype=np.float32))
        self.log_mels = LogMels(impulses, settings.filters, self.hop, float(kaldi.ENERGY_FLOOR))

    def forward(self, samples: Tensor) -> Tensor:
        frames = (length_of(samples) + self.hop // 2) // self.hop
        samples = at_least(samples, 1)
        length = length_of(samples)
        before = self.window // 2 - self.hop // 2
        places = (steps_to(length + before + self.window) - before) % (2 * length)
        padded = samples[torch.minimum(places, 2 * length - 1 - places)]
        features: Tensor = self.log_mels(padded)[:frames]
        return features


class _PlainConformer(nn.Module):
    """Normalises ``(frames, bands)`` as a clip is, encodes it, and applies ``head``."""

    def __init__(self, conformer: Conformer, head: nn.Module) -> None:
        super().__init__()
        self.head = head
        self.conformer = conformer

    def forward(self, features: Tensor) -> Tensor:
        features = features.half().float()  # as the cache stores them
        features = torch.maximum(features, features.max() - DYNAMIC_RANGE)
        features = at_least((features - features.mean(0)) / TYPICAL_DEVIATION, MIN_FRAMES)

        subsampling = self.conformer.subsampling
        width = self.conformer.config.width
        x = subsampling.second(subsampling.first(features[None, None]).relu()).relu()
        x = subsampling.out(x[0].permute(1, 2, 0).flatten(1)) * math.sqrt(width)

        time = length_of(x)
        positions = relative_positions(time, width, x.device)  # type: ignore[arg-type]
        distance_rows = time - 1 - steps_to(time)[:, None] + steps_to(time)
        for block in self.conformer.blocks:
            assert isinstance(block, Block)
            x = x + 0.5 * _feed_forward(block.feed_forward_in, x)
            x = x + _attention(block.attention, x, positions, distance_rows)
            x = x + _convolution(block.convolution, x)
            x = block.norm(x + 0.5 * _feed_forward(block.feed_forward_out, x))
        output: Tensor = self.head(x)
        return output


def _feed_forward(module: FeedForward, x: Tensor) -> Tensor:
    output: Tensor = module.down(F.silu(module.up(module.norm(x))))
    return output


def _attention(module: Attention, x: Tensor, positions: Tensor, distance_rows: Tensor) -> Tensor:
    """``distance_rows (time, time)`` has the row of ``positions`` for each query and key."""
    heads = (module.heads, module.head_size)
    qkv = module.qkv(module.norm(x)).view(-1, 3, *heads).permute(1, 2, 0, 3)
    query, key, value = qkv.unbind()  # (heads, time, size)
    query = query * module.head_size**-0.5
    position_keys = module.position(positions).view(-1, *heads).permute(1, 2, 0)
    by_distance = (query + module.position_bias[:, 0]) @ position_keys
    scores = (query + module.content_bias[:, 0]) @ key.transpose(1, 2)
    scores = scores + by_distance.gather(2, distance_rows.expand_as(scores))
    output: Tensor = module.out((scores.softmax(2) @ value).transpose(0, 1).flatten(1))
    return output


def _convolution(module: Convolution, x: Tensor) -> Tensor:
    values, gates = module.gate(module.norm(x)).split(module.out.in_features, dim=1)
    x = nn.Conv1d.forward(module.depthwise, (values * gates.sigmoid()).t()[None])[0].t()
    output: Tensor = module.out(F.silu(module.depthwise_norm(x)))
    return output
