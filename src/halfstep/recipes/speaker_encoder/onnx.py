"""All of ``SpeakerEmbedder.embed`` after resampling, in plain operators that can be traced."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.data.features import mel, speaker
from halfstep.data.features.speaker import VoiceFeatures
from halfstep.models.ge2e import SpeakerEncoder, l2_normalise
from halfstep.recipes.exporting.onnx.capability import (
    Network,
    OnnxModel,
    at_least,
    length_of,
    steps_to,
)
from halfstep.recipes.exporting.onnx.spectra import LogMels


def onnx_model(encoder: SpeakerEncoder, last_window_share: float, silence: float) -> OnnxModel:
    """Give the network from a waveform to its embedding.

    Args:
        encoder: The trained model.
        last_window_share: A last window that is less full than this is dropped.
        silence: The log mel power that fills a short window.
    """
    network = Network(
        module=nn.Sequential(_VoiceFeatures(), _MeanOfWindows(encoder, last_window_share, silence)),
        example=torch.zeros(3 * VoiceFeatures.sample_rate),
        takes="samples",
        gives="embeddings",
        windows=None,
    )
    return OnnxModel(network=network, sample_rate=VoiceFeatures.sample_rate)


class _VoiceFeatures(nn.Module):
    """Computes what ``VoiceFeatures`` does."""

    def __init__(self) -> None:
        super().__init__()
        impulses = np.diag(mel.hann(speaker.FFT_SAMPLES, speaker.FFT_SAMPLES))
        filters = VoiceFeatures().filters
        self.log_mels = LogMels(impulses, filters, speaker.HOP_SAMPLES, speaker.POWER_FLOOR)

    def forward(self, samples: Tensor) -> Tensor:
        samples = at_least(samples, 2)
        rms = samples.square().mean().sqrt()
        gain = (10 ** (speaker.LEVEL_DBFS / 20) / (rms + 1e-9)).clamp(min=1)
        samples = _without_silence(samples * gain)
        length = length_of(samples)
        period = 2 * length - 2
        places = (steps_to(length + speaker.FFT_SAMPLES) - speaker.FFT_SAMPLES // 2) % period
        features: Tensor = self.log_mels(samples[torch.minimum(places, period - places)])
        return features.half().float()  # as the cache has them


def _without_silence(samples: Tensor) -> Tensor:
    """Compute what ``speaker.without_silence`` does."""
    size = speaker.VAD_WINDOW_SAMPLES
    count = (length_of(samples) // size).clamp(min=1)
    windows = at_least(samples, size)[: count * size].view(-1, size)
    variances = (windows - windows.mean(1, keepdim=True)).square().mean(1)
    levels = 10 * torch.log10(variances + speaker.POWER_FLOOR)
    in_order = levels.sort().values
    floor, peak = (_percentile(in_order, percent) for percent in speaker.FLOOR_AND_PEAK_PERCENTILES)
    threshold = torch.maximum(floor + speaker.ABOVE_FLOOR_DB, peak - speaker.MAX_BELOW_PEAK_DB)
    threshold = torch.minimum(threshold, peak - speaker.MIN_BELOW_PEAK_DB)

    votes = _count_nearby(levels >= threshold, speaker.VOTING_WINDOWS)
    is_kept = _count_nearby(votes > speaker.VOTING_WINDOWS // 2, speaker.DILATION_WINDOWS) > 0
    keeps_all = (count < speaker.VOTING_WINDOWS) | (is_kept.long().sum() == 0)
    by_sample = torch.cat(
        [is_kept.long()[:, None].repeat(1, size).flatten(), torch.zeros(size).long()]
    )
    return samples[((by_sample[: length_of(samples)] > 0) | keeps_all).nonzero()[:, 0]]


def _percentile(in_order: Tensor, percent: float) -> Tensor:
    """Interpolate between two sorted values, as NumPy does."""
    place = (length_of(in_order) - 1) * (percent / 100)
    below = in_order[place.floor().long()]
    above = in_order[place.ceil().long()]
    return below + (above - below) * (place - place.floor())


def _count_nearby(flags: Tensor, width: int) -> Tensor:
    """Count the true ones among the ``width`` around each, with one more after it than before."""
    padded = F.pad(flags.float()[None, None], ((width - 1) // 2, width // 2))
    return F.conv1d(padded, torch.ones(1, 1, width))[0, 0]


class _MeanOfWindows(nn.Module):
    """Computes what ``embed_features`` does: ``(frames, bands)`` to ``(1, size)``."""

    def __init__(self, encoder: SpeakerEncoder, last_window_share: float, silence: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.last_window_share = last_window_share
        self.silence = silence

    def forward(self, mels: Tensor) -> Tensor:
        config = self.encoder.config
        size = config.window_frames
        hop = size // 2
        length = length_of(mels)
        count = length // hop
        is_last_short = length - 1 - (count - 1) * hop < self.last_window_share * size
        starts = steps_to((count - is_last_short.long()).clamp(min=1)) * hop

        stacked = config.stacked_frames
        time = size // stacked
        padded = torch.cat([mels, torch.full((size, VoiceFeatures.bands), self.silence)])
        windows = self.encoder.scaled(padded)[starts[:, None] + torch.arange(time * stacked)]
        x = windows.reshape(-1, time, stacked * VoiceFeatures.bands).transpose(0, 1)
        outputs, _ = self.encoder.lstm(x)
        if config.pools == "last":
            embeddings = self.encoder.linear(outputs[-1]).relu()
        else:
            steps = ((length - starts) // stacked).clamp(1, time)
            shares = (torch.arange(time)[:, None] < steps).float() / steps.float()
            embeddings = self.encoder.linear((outputs * shares[..., None]).sum(0))
        return l2_normalise(l2_normalise(embeddings).sum(0, keepdim=True))
