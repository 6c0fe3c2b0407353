"""wav2vec2's frozen convolutions over the waveform, as matrix products on real samples only."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.matmul import PackedMatmul
from halfstep.ops.packing import Packing, fitted
from halfstep.runtime.autocast import to_autocast_dtype
from halfstep.runtime.cuda.transfer import send

_CHUNKED_ON = {"cpu"}
_CHUNK_FRAMES = 160
"""On a CPU, the first layer's output for this many frames stays in the cache."""

_Linear = Callable[[Tensor], Tensor]


def span(kernels: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The samples that one frame sees, and the samples from one frame to the next."""
    field, hop = 1, 1
    for kernel, stride in zip(kernels, strides, strict=True):
        field, hop = field + (kernel - 1) * hop, hop * stride
    return field, hop


def _product(conv: nn.Conv1d) -> _Linear:
    """A convolution for rows of unfolded input. On a CPU it serves many chunks."""
    [weight] = to_autocast_dtype(conv.weight.mT.flatten(1))
    if weight.is_cpu:
        return PackedMatmul(weight, _CHUNK_FRAMES, conv.bias)
    return partial(F.linear, weight=weight, bias=conv.bias)


class FrontEnd(nn.Module):
    """Each utterance gets what it would get alone, also under a group norm over time."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.conv_layers: Any = stock.conv_layers
        convs = [layer.conv for layer in self.conv_layers]
        self.field, self.hop = span([c.kernel_size[0] for c in convs], [c.stride[0] for c in convs])

    @torch.no_grad()
    def forward(self, waves: Tensor, lengths: Sequence[int], packing: Packing) -> Tensor:
        """``(batch, samples)`` to packed ``(frames, channels)``."""
        first = to_autocast_dtype(self._first_layer(waves, lengths))[0]
        products = [_product(layer.conv) for layer in self.conv_layers[1:]]
        if waves.device.type not in _CHUNKED_ON:
            waves = fitted(waves, self.field + (packing.time - 1) * self.hop)
            return packing.pack(self._convolve(waves, first, products))
        parts = []
        for row, length in enumerate(lengths):
            frames = (length - self.field) // self.hop + 1
            size = -(-frames // -(-frames // _CHUNK_FRAMES))
            for start in range(0, frames, size):
                end = (min(start + size, frames) - 1) * self.hop + self.field
                chunk = waves[row : row + 1, start * self.hop : end]
                parts.append(self._convolve(chunk, first[row : row + 1], products)[0])
        return torch.cat(parts)

    def _first_layer(self, waves: Tensor, lengths: Sequence[int]) -> Tensor:
        """``(batch, kernel + 1, channels)``: the weight and the bias, with a group norm folded in.

        A channel's mean and variance over time follow from those of the waveform's patches, so the
        largest tensor of the model is never normalised, nor needed whole.
        """
        layer = self.conv_layers[0]
        conv, norm = layer.conv, getattr(layer, "layer_norm", None)
        weight = conv.weight[:, 0].T
        if not isinstance(norm, nn.GroupNorm):
            bias = torch.zeros_like(weight[0]) if conv.bias is None else conv.bias
            return torch.cat([weight, bias[None]]).expand(len(waves), -1, -1)
        kernel, stride = len(weight), conv.stride[0]
        counts = torch.tensor([(length - kernel) // stride + 1 for length in lengths])
        counts = send(counts, waves.device)[:, None, None]
        patches = waves.unfold(1, kernel, stride).double()  # a high-pass filter cancels digits
        patches = patches * (torch.arange(patches.shape[1], device=waves.device)[:, None] < counts)
        weight = weight.double()
        mean = patches.sum(1, keepdim=True) / counts @ weight
        square = (patches.mT @ patches / counts @ weight * weight).sum(1, keepdim=True)
        gain = norm.weight * (square - mean**2 + norm.eps).rsqrt()
        return torch.cat([weight * gain, norm.bias - mean * gain], dim=1).to(waves.dtype)

    def _convolve(self, waves: Tensor, first: Tensor, products: Sequence[_Linear]) -> Tensor:
        x = waves.to(first.dtype)[..., None]
        for layer, product in zip(self.conv_layers, (None, *products), strict=True):
            conv = layer.conv
            patches = x.unfold(1, conv.kernel_size[0], conv.stride[0]).mT.flatten(2)
            if product is None:
                x = F.pad(patches, (0, 1), value=1) @ first
            else:
                x = torch.unflatten(product(patches.flatten(0, 1).contiguous()), 0, (len(x), -1))
            if isinstance(norm := getattr(layer, "layer_norm", None), nn.LayerNorm):
                x = norm(x).to(x.dtype)
            x = layer.activation(x)
        return x
