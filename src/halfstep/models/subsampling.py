"""The Conformer's front end: two strided convolutions that keep one frame in four."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.matmul import PackedMatmul
from halfstep.ops.packing import Packing, fitted
from halfstep.runtime.autocast import to_autocast_dtype

MIN_FRAMES = 7
"""The receptive field: the shortest input that gives an output frame."""

_CHUNK_ELEMENTS = 1 << 21


def subsampled_length(length: int) -> int:
    """What two unpadded convolutions of kernel 3 and stride 2 leave of ``length``."""
    return max(((length - 1) // 2 - 1) // 2, 0)


def _hidden(patches: Tensor, first: Tensor) -> Tensor:
    """The first convolution at the 9 places that each output reads: ``(rows, 9 * channels)``."""
    return (patches.flatten(0, 1) @ first).relu_().view(len(patches), -1)


class _TwoConvolutions(torch.autograd.Function):
    """Both convolutions as matrix products, a cache-sized chunk at a time.

    The first one's output is the largest tensor of the whole model and costs next to nothing to
    compute, so it is never stored: the backward pass makes it again.

    ``patches (rows, 9, 10)``, ``first (10, channels)``, ``second (channels, 9 * channels)``.
    The tenth tap is a constant 1 that carries the first bias.
    """

    @staticmethod
    def forward(ctx: Any, patches: Tensor, first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
        rows = ctx.rows = max(_CHUNK_ELEMENTS // second.shape[1], 2)
        with torch.autocast("cpu", enabled=False):
            outer = PackedMatmul(second, rows, bias)  # oneDNN's own ReLU would turn NaN into 0
            out = torch.cat([outer(_hidden(chunk, first)).relu_() for chunk in patches.split(rows)])
        ctx.save_for_backward(patches, first, second, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        patches, first, second, out = ctx.saved_tensors
        relu_backward = torch.ops.aten.threshold_backward
        grad = relu_backward(grad, out, 0).contiguous()
        wide = torch.promote_types(grad.dtype, torch.float32)
        grad_first = torch.zeros_like(first, dtype=wide)
        grad_second = torch.zeros_like(second, dtype=wide)
        inwards = PackedMatmul(second.T, ctx.rows)
        for chunk, of_chunk in zip(patches.split(ctx.rows), grad.split(ctx.rows), strict=True):
            hidden, inner = _hidden(chunk, first), inwards(of_chunk)
            grad_second += of_chunk.T @ hidden
            relu_backward.grad_input(inner, hidden, 0, grad_input=inner)
            grad_first += chunk.flatten(0, 1).T @ inner.view(-1, first.shape[1])
        return None, grad_first, grad_second, grad.sum(0)


class Subsampling(nn.Module):
    """``(batch, time, bands)`` features to packed ``(frames, width)`` at a quarter of the rate."""

    def __init__(self, bands: int, channels: int, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, channels, 3, stride=2)
        self.second = nn.Conv2d(channels, channels, 3, stride=2)
        self.out = nn.Linear(subsampled_length(bands) * channels, width)

    def forward(self, features: Tensor, packing: Packing) -> Tensor:
        features = fitted(features, 4 * packing.time + 3)
        fast = features.device.type == "cpu" and not features.requires_grad
        out: Tensor = self.out((self.chunked if fast else self.plain)(features, packing))
        return out

    def plain(self, features: Tensor, packing: Packing) -> Tensor:
        """The stock convolutions: the twin that tests compare with, and the path on a GPU."""
        x = self.second(self.first(features.unsqueeze(1)).relu()).relu()
        return packing.pack(x.permute(0, 2, 3, 1)).flatten(1)

    def chunked(self, features: Tensor, packing: Packing) -> Tensor:
        """The same result from real frames only."""
        assert self.first.bias is not None and self.second.bias is not None
        [features] = to_autocast_dtype(features)
        windows = packing.pack(features.unfold(1, MIN_FRAMES, 4)).unfold(1, MIN_FRAMES, 4)
        patches = windows.unfold(2, 3, 2).unfold(3, 3, 2).reshape(-1, 9, 9)
        first = torch.cat([self.first.weight.flatten(1).T, self.first.bias[None]])
        second = self.second.weight.permute(0, 2, 3, 1).flatten(1)
        inputs = to_autocast_dtype(F.pad(patches, (0, 1), value=1), first, second, self.second.bias)
        out: Tensor = _TwoConvolutions.apply(*inputs)  # type: ignore[no-untyped-call]
        return out.view(len(windows), -1)
