"""HiFi-GAN's multi-period and multi-scale discriminators, and some that look at spectrograms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.hifigan.layers import SLOPE, Convolution, Norm, Weights, as_image, weights_of
from halfstep.models.hifigan.spectra import Spectrogram

_PERIOD_KERNEL = 5
_PERIOD_STRIDE = 3
_SCORE_KERNEL = 3
_RESOLUTION_KERNEL = 3
_RESOLUTION_POWER_FLOOR = 1e-6
_TYPICAL_LOG_MAGNITUDE = -3.5

FeatureMaps = list[Tensor]
"""Each layer's ``(batch, channels, rows, time)`` output. The last is the score."""


@dataclass(frozen=True, kw_only=True)
class DiscriminatorConfig:
    """The discriminators' sizes. The defaults are HiFi-GAN's."""

    periods: tuple[int, ...] = (2, 3, 5, 7, 11)
    period_channels: tuple[int, ...] = (32, 128, 512, 1024, 1024)
    scale_norms: tuple[Norm, ...] = ("spectral", "weight", "weight")
    """One sub-discriminator for each, at half the sample rate of the one before."""
    scale_channels: tuple[int, ...] = (128, 128, 256, 512, 1024, 1024, 1024)
    scale_kernels: tuple[int, ...] = (15, 41, 41, 41, 41, 41, 5)
    scale_strides: tuple[int, ...] = (1, 2, 2, 4, 4, 1, 1)
    scale_groups: tuple[int, ...] = (1, 4, 16, 16, 16, 16, 1)
    resolutions: tuple[int, ...] = ()
    """A sub-discriminator for each, on a spectrogram with windows of this many samples."""
    resolution_channels: tuple[int, ...] = (96, 96)


VITS = DiscriminatorConfig(
    scale_norms=("weight",),
    scale_channels=(16, 64, 256, 1024, 1024, 1024),
    scale_kernels=(15, 41, 41, 41, 41, 5),
    scale_strides=(1, 4, 4, 4, 4, 1),
    scale_groups=(1, 4, 16, 64, 256, 1),
)
"""The discriminators of VITS."""

LIGHT = DiscriminatorConfig(
    period_channels=(16, 32, 64, 128, 128),
    scale_norms=("spectral",),
    scale_channels=(16, 32, 64, 128, 128),
    scale_kernels=(15, 21, 21, 21, 5),
    scale_strides=(2, 4, 4, 4, 1),
    scale_groups=(1, 1, 2, 4, 1),
)
"""Discriminators for training on a CPU."""


class FeaturePair(NamedTuple):
    """One sub-discriminator's feature maps of a recording and of the generator's output."""

    real: FeatureMaps
    fake: FeatureMaps


class SubDiscriminator(nn.Module):
    """A stack of convolutions that ends in a score for each stretch of its input."""

    def __init__(self, convs: Sequence[Convolution], channels: int, norm: Norm) -> None:
        super().__init__()
        self.convs = nn.ModuleList(convs)
        self.conv_post = Convolution(channels, 1, _SCORE_KERNEL, norm=norm)

    def arrange(self, samples: Tensor) -> Tensor:
        """Turn ``(batch, samples)`` into the ``(batch, channels, rows, time)`` to look at."""
        raise NotImplementedError

    def forward(
        self, samples: Tensor, weights: Mapping[nn.Module, Weights] | None = None
    ) -> FeatureMaps:
        """Score ``(batch, samples)``, with what ``weights_of`` gave if calls share that."""
        weights = weights or weights_of(self.modules())
        x = self.arrange(samples)
        maps = []
        for conv in self.convs:
            x = F.leaky_relu(conv(x, weights[conv]), SLOPE)
            maps.append(x)
        return [*maps, self.conv_post(x, weights[self.conv_post])]


class PeriodDiscriminator(SubDiscriminator):
    """Looks at every ``period``-th sample, from each possible start."""

    def __init__(self, period: int, channels: tuple[int, ...]) -> None:
        inputs = (1, *channels[:-1])
        strides = [_PERIOD_STRIDE] * (len(channels) - 1) + [1]
        convs = [
            Convolution(before, after, _PERIOD_KERNEL, stride=stride)
            for before, after, stride in zip(inputs, channels, strides, strict=True)
        ]
        super().__init__(convs, channels[-1], "weight")
        self.period = period

    def arrange(self, samples: Tensor) -> Tensor:
        """Fold the samples into ``period`` rows."""
        missing = -samples.shape[1] % self.period
        # By hand, since the gradient of PyTorch's reflection padding is not deterministic on CUDA.
        reflected = samples[:, -1 - missing : -1].flip(1)
        padded = torch.cat([samples, reflected], 1)
        rows = torch.unflatten(padded, 1, (-1, self.period)).mT
        return rows.contiguous()[..., None].permute(0, 3, 1, 2)


class ScaleDiscriminator(SubDiscriminator):
    """Looks at the samples after their rate has been halved ``halvings`` times."""

    def __init__(self, halvings: int, config: DiscriminatorConfig) -> None:
        norm = config.scale_norms[halvings]
        channels = config.scale_channels
        layers = zip(
            (1, *channels[:-1]),
            channels,
            config.scale_kernels,
            config.scale_strides,
            config.scale_groups,
            strict=True,
        )
        convs = [
            Convolution(before, after, size, stride=stride, groups=groups, norm=norm)
            for before, after, size, stride, groups in layers
        ]
        super().__init__(convs, channels[-1], norm)
        self.halvings = halvings

    def arrange(self, samples: Tensor) -> Tensor:
        """Pool the samples."""
        x = samples[:, None]
        for _ in range(self.halvings):
            x = F.avg_pool1d(x, 4, stride=2, padding=2)
        return as_image(x)


class ResolutionDiscriminator(SubDiscriminator):
    """Looks at a log-spectrogram, as in UnivNet, but with the bins as channels.

    It tells a generator's faults after tens of steps. One that gets samples needs thousands.
    """

    def __init__(self, window: int, channels: tuple[int, ...]) -> None:
        inputs = (window // 2 + 1, *channels[:-1])
        convs = [
            Convolution(before, after, _RESOLUTION_KERNEL)
            for before, after in zip(inputs, channels, strict=True)
        ]
        super().__init__(convs, channels[-1], "weight")
        self.spectrogram = Spectrogram(window, window, window // 4, _RESOLUTION_POWER_FLOOR)

    def arrange(self, samples: Tensor) -> Tensor:
        """Take the spectrogram."""
        return as_image(self.spectrogram(samples).log().mT - _TYPICAL_LOG_MAGNITUDE)


class Discriminators(nn.Module):
    """The multi-scale (``msd``), multi-period (``mpd``) and multi-resolution (``mrd``) ones."""

    def __init__(self, config: DiscriminatorConfig) -> None:
        super().__init__()
        scales = range(len(config.scale_norms))
        self.msd = nn.ModuleList(ScaleDiscriminator(halvings, config) for halvings in scales)
        self.mpd = nn.ModuleList(
            PeriodDiscriminator(period, config.period_channels) for period in config.periods
        )
        self.mrd = nn.ModuleList(
            ResolutionDiscriminator(window, config.resolution_channels)
            for window in config.resolutions
        )

    def members(self) -> list[SubDiscriminator]:
        """List the sub-discriminators of all three."""
        return [member for member in self.modules() if isinstance(member, SubDiscriminator)]

    def forward(self, samples: Tensor) -> list[Tensor]:
        """Give each sub-discriminator's ``(batch, scores)`` for ``(batch, samples)``."""
        return [member(samples)[-1].flatten(1) for member in self.members()]

    def compare(self, real: Tensor, fake: Tensor) -> list[FeaturePair]:
        """Score two ``(batch, samples)``, with a gradient for ``fake`` and none for the weights."""
        pairs = []
        for member in self.members():
            with torch.no_grad():
                weights = weights_of(member.modules())
                real_maps = member(real, weights)
            pairs.append(FeaturePair(real_maps, member(fake, weights)))
        return pairs
