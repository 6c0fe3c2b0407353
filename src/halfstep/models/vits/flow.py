"""The posterior encoder and the coupling flow, which are both built on a WaveNet."""

import torch
from torch import Tensor, nn

from halfstep.models.hifigan.layers import Convolution
from halfstep.models.vits.config import VitsConfig
from halfstep.models.vits.layers import Flip, Fp32Conv, Gaussian

_KERNEL = 5


class WaveNet(nn.Module):
    """Gated convolutions, neither causal nor dilated. The output sums their skip connections."""

    def __init__(self, width: int, layers: int, speaker_width: int) -> None:
        super().__init__()
        self.in_layers = nn.ModuleList(
            Convolution(width, 2 * width, _KERNEL) for _ in range(layers)
        )
        # The last layer has only a skip connection.
        output_widths = [2 * width] * (layers - 1) + [width]
        self.res_skip_layers = nn.ModuleList(Convolution(width, size, 1) for size in output_widths)
        self.cond_layer = None
        if speaker_width:
            self.cond_layer = Convolution(speaker_width, 2 * width * layers, 1)

    def forward(self, x: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        """Transform ``(batch, width, frames)``."""
        layers = len(self.in_layers)
        biases = None
        if self.cond_layer is not None:
            biases = self.cond_layer(speaker).chunk(layers, dim=1)
        mask = mask.to(x.dtype)
        skips: list[Tensor] = []
        for layer in range(layers):
            gates = self.in_layers[layer](x * mask)
            if biases is not None:
                gates = gates + biases[layer]
            content, gate = gates.chunk(2, dim=1)
            skip = self.res_skip_layers[layer](content.tanh() * gate.sigmoid())
            if layer < layers - 1:
                residual, skip = skip.chunk(2, dim=1)
                x = x + residual
            skips.append(skip)
        return sum(skips[1:], start=skips[0]) * mask


class PosteriorEncoder(nn.Module):
    """Gives a distribution over the latents of a recording."""

    def __init__(self, config: VitsConfig) -> None:
        super().__init__()
        width = config.posterior_width
        self.pre = nn.Conv1d(config.spectrum_bins, width, 1)
        self.enc = WaveNet(width, config.posterior_layers, config.speaker_width)
        self.proj = Fp32Conv(width, 2 * config.latent)

    def forward(self, spectrogram: Tensor, mask: Tensor, speaker: Tensor | None = None) -> Gaussian:
        """Encode a linear spectrogram, ``(batch, bins, frames)``."""
        hidden = self.enc(self.pre(spectrogram), mask, speaker)
        return Gaussian.from_channels(self.proj(hidden) * mask)


class Coupling(nn.Module):
    """Shifts the second half of the channels by what it predicts from the first."""

    def __init__(self, config: VitsConfig) -> None:
        super().__init__()
        self.pre = nn.Conv1d(config.latent // 2, config.width, 1)
        self.enc = WaveNet(config.width, config.flow_layers, config.speaker_width)
        self.post = Fp32Conv(config.width, config.latent // 2, zeros=True)

    def forward(
        self, x: Tensor, mask: Tensor, speaker: Tensor | None, inverse: bool = False
    ) -> Tensor:
        """Transform ``(batch, latent, frames)``, or undo that."""
        kept, changed = x.chunk(2, dim=1)
        shift = self.post(self.enc(self.pre(kept), mask, speaker))
        changed = changed - shift if inverse else changed + shift
        return torch.cat([kept, changed], dim=1) * mask


class Flow(nn.Module):
    """Maps the decoder's latents to the prior's space. It preserves volume."""

    def __init__(self, config: VitsConfig) -> None:
        super().__init__()
        self.flows = nn.ModuleList()
        for _ in range(config.flows):
            self.flows.extend([Coupling(config), Flip()])

    def forward(self, z: Tensor, mask: Tensor, speaker: Tensor | None = None) -> Tensor:
        """Transform ``(batch, latent, frames)``."""
        for index in range(0, len(self.flows), 2):
            z = self.flows[index](z, mask, speaker)
            z = self.flows[index + 1](z)
        return z

    def inverse(self, z: Tensor, mask: Tensor, speaker: Tensor | None = None) -> Tensor:
        """Undo ``forward``."""
        for index in reversed(range(0, len(self.flows), 2)):
            z = self.flows[index + 1](z)
            z = self.flows[index](z, mask, speaker, inverse=True)
        return z
