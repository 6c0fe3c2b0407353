"""wav2vec2's frozen convolutions over the waveform, as matmuls on real samples only."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.matmul import PackedMatmul
from halfstep.ops.packing import Packing, pad_or_trim
from halfstep.runtime.autocast import to_autocast_dtype
from halfstep.runtime.cuda.transfer import send

_CHUNKED_ON = {"cpu"}
"""The device types that convolve a chunk of one utterance at a time, instead of the batch."""
_CHUNK_FRAMES = 160
"""On a CPU, the first layer's output for this many frames stays in the cache."""

_Matmul = Callable[[Tensor], Tensor]


def receptive_field_and_hop(kernels: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """Compute the receptive field and the hop of a stack of convolutions, both in samples."""
    receptive_field = 1
    hop = 1
    for kernel, stride in zip(kernels, strides, strict=True):
        receptive_field += (kernel - 1) * hop
        hop *= stride
    return receptive_field, hop


class FrontEnd(nn.Module):
    """The feature extractor. Each utterance gets what it would alone, also under a group norm."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.conv_layers: Any = original.conv_layers
        kernels = [layer.conv.kernel_size[0] for layer in self.conv_layers]
        strides = [layer.conv.stride[0] for layer in self.conv_layers]
        self.receptive_field, self.hop = receptive_field_and_hop(kernels, strides)

    def frames_from(self, samples: int) -> int:
        """Count the frames that this many samples give."""
        return (samples - self.receptive_field) // self.hop + 1

    def samples_for(self, frames: int) -> int:
        """Count the samples that this many frames read."""
        return (frames - 1) * self.hop + self.receptive_field

    @torch.no_grad()
    def forward(self, waves: Tensor, lengths: Sequence[int], packing: Packing) -> Tensor:
        """Map ``(batch, samples)`` to packed ``(frames, channels)``."""
        [first_weights] = to_autocast_dtype(self._first_weights(waves, lengths))
        matmuls = [_as_matmul(layer.conv) for layer in self.conv_layers[1:]]
        if waves.device.type not in _CHUNKED_ON:
            waves = pad_or_trim(waves, self.samples_for(packing.time))
            return packing.pack(self._convolve(waves, first_weights, matmuls))
        outputs = []
        for row, length in enumerate(lengths):
            for samples in self._chunks(length):
                chunk = waves[row : row + 1, samples]
                outputs.append(self._convolve(chunk, first_weights[row : row + 1], matmuls)[0])
        return torch.cat(outputs)

    def _chunks(self, length: int) -> list[slice]:
        """Divide an utterance's frames into chunks of about equal size, and give their samples."""
        frames = self.frames_from(length)
        chunk_count = math.ceil(frames / _CHUNK_FRAMES)
        chunk_frames = math.ceil(frames / chunk_count)
        return [
            slice(start * self.hop, self.samples_for(min(start + chunk_frames, frames)))
            for start in range(0, frames, chunk_frames)
        ]

    def _first_weights(self, waves: Tensor, lengths: Sequence[int]) -> Tensor:
        """Make each utterance's first weight, over its bias: ``(batch, kernel + 1, channels)``.

        A group norm is folded in. A channel's mean and variance over time follow from those of the
        waveform's patches, so the model's largest tensor is never normalised, nor needed whole.
        """
        conv = self.conv_layers[0].conv
        norm = getattr(self.conv_layers[0], "layer_norm", None)
        weight = conv.weight[:, 0].T  # (kernel, channels)
        if not isinstance(norm, nn.GroupNorm):
            bias = torch.zeros_like(weight[0]) if conv.bias is None else conv.bias
            return torch.cat([weight, bias[None]]).expand(len(waves), -1, -1)

        kernel = conv.kernel_size[0]
        stride = conv.stride[0]
        counts = torch.tensor([(length - kernel) // stride + 1 for length in lengths])
        counts = send(counts, waves.device)[:, None, None]
        patches = waves.unfold(1, kernel, stride).double()  # a high-pass filter cancels digits
        is_real = torch.arange(patches.shape[1], device=waves.device)[:, None] < counts
        patches = patches * is_real
        weight = weight.double()
        mean = (patches.sum(1, keepdim=True) / counts) @ weight
        second_moments = patches.mT @ patches / counts  # (batch, kernel, kernel)
        mean_square = ((second_moments @ weight) * weight).sum(1, keepdim=True)
        gain = norm.weight * (mean_square - mean**2 + norm.eps).rsqrt()
        return torch.cat([weight * gain, norm.bias - mean * gain], dim=1).to(waves.dtype)

    def _convolve(self, waves: Tensor, first_weights: Tensor, matmuls: Sequence[_Matmul]) -> Tensor:
        """Run all layers: ``(batch, samples)`` to ``(batch, time, channels)``."""
        x = waves.to(first_weights.dtype)[..., None]
        for index, layer in enumerate(self.conv_layers):
            patches = x.unfold(1, layer.conv.kernel_size[0], layer.conv.stride[0]).mT.flatten(2)
            if index == 0:
                x = F.pad(patches, (0, 1), value=1) @ first_weights  # the 1 carries the bias
            else:
                x = matmuls[index - 1](patches.flatten(0, 1).contiguous())
                x = torch.unflatten(x, 0, (len(waves), -1))
            norm = getattr(layer, "layer_norm", None)
            if isinstance(norm, nn.LayerNorm):
                x = norm(x).to(x.dtype)
            x = layer.activation(x)
        return x


def _as_matmul(conv: nn.Conv1d) -> _Matmul:
    """Turn a convolution into a matmul on unfolded rows. On a CPU it serves many chunks."""
    [weight] = to_autocast_dtype(conv.weight.mT.flatten(1))
    if weight.is_cpu:
        return PackedMatmul(weight, _CHUNK_FRAMES, conv.bias)
    return partial(F.linear, weight=weight, bias=conv.bias)
