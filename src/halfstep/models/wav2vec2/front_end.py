"""wav2vec2's frozen convolutions over the waveform, as matmuls on real samples only."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.lengths import Lengths, lengths_on
from halfstep.ops.matmul import PackedMatmul
from halfstep.ops.norm import layer_norm
from halfstep.ops.packing import Packing, pad_or_trim
from halfstep.runtime.autocast import autocast_dtype, to_autocast_dtype

_CHUNKED_ON = {"cpu"}
"""The device types that convolve a chunk of one utterance at a time, instead of the batch."""
_CHUNK_FRAMES = 160
"""On a CPU, the first layer's output for this many frames stays in the cache."""
_INPUT_MULTIPLE = 8
"""Tensor cores need it of the first layer's matmul."""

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

    def padded_samples(self, frames: int) -> int:
        """Count the samples that a batch of this many frames is padded to. No clip has more."""
        first = self.conv_layers[0].conv
        spare_frames = math.ceil(self.receptive_field / self.hop)
        return int((frames + spare_frames) * self.hop + first.kernel_size[0] - first.stride[0])

    @torch.no_grad()
    def forward(self, waves: Tensor, lengths: Lengths, packing: Packing) -> Tensor:
        """Map ``(batch, samples)`` to packed ``(frames, channels)``."""
        if waves.device.type not in _CHUNKED_ON or isinstance(lengths, Tensor):
            waves = pad_or_trim(waves, self.padded_samples(packing.time))
            return packing.pack(self._convolve_batch(waves, lengths)[:, : packing.time])
        first_weights = self._first_weights(waves, lengths, stretches=1)
        matmuls = [_as_matmul(layer.conv) for layer in self.conv_layers[1:]]
        outputs = []
        for row, length in enumerate(lengths):
            for samples in self._chunks(length):
                chunk = waves[row, samples]
                outputs.append(self._convolve_chunk(chunk, first_weights[row], matmuls))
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

    def _first_weights(self, waves: Tensor, lengths: Lengths, stretches: int) -> Tensor:
        """Make each utterance's first weight, over its bias: ``(batch, kernel + 1, channels)``.

        A group norm is folded in. A channel's mean and variance over time follow from those of the
        waveform's patches, so the model's largest tensor is never normalised, nor needed whole.
        The patches are summed in equal ``stretches``, which a GPU works on side by side.
        """
        conv = self.conv_layers[0].conv
        norm = getattr(self.conv_layers[0], "layer_norm", None)
        weight = conv.weight[:, 0].T  # (kernel, channels)
        if not isinstance(norm, nn.GroupNorm):
            bias = torch.zeros_like(weight[0]) if conv.bias is None else conv.bias
            return torch.cat([weight, bias[None]]).expand(len(waves), -1, -1)

        kernel = conv.kernel_size[0]
        stride = conv.stride[0]
        samples = lengths_on(waves.device, lengths)[:, None, None]
        counts = ((samples - kernel) // stride + 1).clamp(min=1)  # a filler row has no samples
        patches = waves.unfold(1, kernel, stride).double()  # a high-pass filter cancels digits
        is_real = torch.arange(patches.shape[1], device=waves.device)[:, None] < counts
        patches = patches * is_real
        weight = weight.double()
        mean = (patches.sum(1, keepdim=True) / counts) @ weight
        parts = torch.unflatten(patches, 1, (stretches, -1))
        second_moments = (parts.mT @ parts).sum(1) / counts  # (batch, kernel, kernel)
        mean_square = ((second_moments @ weight) * weight).sum(1, keepdim=True)
        gain = norm.weight * (mean_square - mean**2 + norm.eps).rsqrt()
        return torch.cat([weight * gain, norm.bias - mean * gain], dim=1).to(waves.dtype)

    def _convolve_chunk(self, wave: Tensor, first_weight: Tensor, matmuls: list[_Matmul]) -> Tensor:
        """Run all layers: ``(samples,)`` to ``(time, channels)``."""
        first_layer, *other_layers = self.conv_layers
        x = _first_convolution(_patches(wave[:, None], first_layer.conv), first_weight)
        x = _normalise_and_activate(x, first_layer)
        for layer, matmul in zip(other_layers, matmuls, strict=True):
            x = _normalise_and_activate(matmul(_patches(x, layer.conv).contiguous()), layer)
        return x

    def _convolve_batch(self, waves: Tensor, lengths: Lengths) -> Tensor:
        """Run all layers: ``(batch, padded samples)`` to ``(batch, time + spare, channels)``.

        Every stride divides a row's length, so the rows can be convolved as one long sequence.
        Only the spare frames at the end of a row read from the next.
        """
        first_layer, *other_layers = self.conv_layers
        stride = first_layer.conv.stride[0]
        weights = self._first_weights(waves, lengths, stretches=self.hop // stride)
        patches = waves.unfold(1, first_layer.conv.kernel_size[0], stride)
        x = _first_convolution(patches, weights).flatten(0, 1)
        x = _normalise_and_activate(x, first_layer)
        for layer in other_layers:
            x = _normalise_and_activate(_convolve(x, layer.conv), layer)
        return torch.unflatten(x, 0, (len(waves), -1))


def _first_convolution(patches: Tensor, weights: Tensor) -> Tensor:
    """Multiply ``(..., time, kernel)`` by ``(..., kernel + 1, channels)``, which ends in the bias.

    Half precision would round the waveform by more than a quiet band holds, and the norm amplifies
    such bands. So each factor is the sum of a rounded part and a remainder, and one matmul adds up
    the three products that matter.
    """
    patches = F.pad(patches, (0, 1), value=1)  # the 1 carries the bias
    if autocast_dtype(patches.device) is None:
        patches = patches.to(weights.dtype)
    else:
        rounded_patches, patch_remainders = _in_two_parts(patches)
        rounded_weights, weight_remainders = _in_two_parts(weights)
        patches = torch.cat([rounded_patches, patch_remainders, rounded_patches], dim=-1)
        weights = torch.cat([rounded_weights, rounded_weights, weight_remainders], dim=-2)
    if not patches.is_cpu:
        added = -patches.shape[-1] % _INPUT_MULTIPLE
        patches = F.pad(patches, (0, added))
        weights = F.pad(weights, (0, 0, 0, added))
    return patches @ weights


def _in_two_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round to autocast's dtype, and give what that has lost too."""
    [rounded] = to_autocast_dtype(x)
    return rounded, (x - rounded).to(rounded.dtype)


def _patches(x: Tensor, conv: nn.Conv1d) -> Tensor:
    """View ``(time, channels)`` as the convolution's overlapping ``(new time, inputs)``."""
    return x.unfold(0, conv.kernel_size[0], conv.stride[0]).mT.flatten(1)


def _normalise_and_activate(x: Tensor, layer: Any) -> Tensor:
    norm = getattr(layer, "layer_norm", None)
    if isinstance(norm, nn.LayerNorm):
        x = layer_norm(norm, x, reader=layer.conv).to(x.dtype)
    output: Tensor = layer.activation(x)
    return output


def _as_matmul(conv: nn.Conv1d) -> _Matmul:
    """Turn a convolution into a matmul on unfolded rows, which serves many chunks."""
    [weight] = to_autocast_dtype(conv.weight.mT.flatten(1))
    return PackedMatmul(weight, _CHUNK_FRAMES, conv.bias)


def _convolve(x: Tensor, conv: nn.Conv1d) -> Tensor:
    """Convolve ``(time, inputs)`` to ``(time / stride, outputs)``, with zeros where it runs out.

    BLAS takes rows at any distance, but none that overlap. So the patches are taken in turns, such
    as the even and the odd ones, and are never copied.
    """
    weight = conv.weight.to(x.dtype).mT.flatten(1).T
    patches = _patches(x, conv)
    output = x.new_empty(len(x) // conv.stride[0], conv.out_channels)
    turns = math.ceil(conv.kernel_size[0] / conv.stride[0])
    for turn in range(turns):
        torch.mm(patches[turn::turns], weight, out=output[turn : len(patches) : turns])
    if len(patches) < len(output):
        output[len(patches) :].zero_()
    return output if conv.bias is None else output.add_(conv.bias.to(x.dtype))
