"""Convolutions over time, with weight norm or spectral norm.

The weights have the names and shapes that PyTorch's ``weight_norm`` and ``spectral_norm`` store.
Both norms are computed in fp32, and only their result is lowered to half precision.
"""

import math
from collections.abc import Iterable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops import casts, folded_convolution
from halfstep.runtime import torch_compat

Norm = Literal["weight", "spectral", "none"]
Weights = tuple[Tensor, Tensor | None]
"""A kernel and a bias."""

SLOPE = 0.1
"""Of the leaky ReLUs."""

_FIRST_POWER_ITERATIONS = 15
_LARGE_KERNEL = 2**20
"""From this many weights on, putting them channels last costs a CPU more than it gains."""


def as_image(x: Tensor) -> Tensor:
    """Turn ``(batch, channels, time)`` into ``(batch, channels, 1, time)``, channels last.

    oneDNN and cuDNN compute in that layout. ``conv1d`` would convert to it and back in each layer.
    """
    return x.mT.contiguous()[:, None].permute(0, 3, 1, 2)


class _NormalisedWeights(nn.Module):
    """A convolution's kernel and bias."""

    def __init__(self, shape: tuple[int, int, int], biases: int, norm: Norm) -> None:
        super().__init__()
        self.norm = norm
        bound = 1 / math.sqrt(shape[1] * shape[2])
        kernel = torch.empty(shape).uniform_(-bound, bound)
        # In the original's order, by which its optimizers number their state.
        self.bias = nn.Parameter(torch.empty(biases).uniform_(-bound, bound)) if biases else None
        if norm == "weight":
            self.weight_g = nn.Parameter(torch.linalg.vector_norm(kernel, dim=(1, 2), keepdim=True))
            self.weight_v: Tensor = nn.Parameter(kernel)
        elif norm == "spectral":
            self.weight_orig = nn.Parameter(kernel)
            self.weight_u = nn.Buffer(torch.randn(shape[0]))
            self.weight_v = nn.Buffer(torch.zeros(shape[1] * shape[2]))
            for _ in range(_FIRST_POWER_ITERATIONS):
                self._refine_singular_vectors()
        else:
            self.weight = nn.Parameter(kernel)

    def kernel(self) -> Tensor:
        """Compute the kernel. A pass that trains it also refines spectral norm's estimate."""
        if self.norm == "none":
            return self.weight
        if self.norm == "weight":
            return torch_compat.weight_norm(self.weight_v, self.weight_g)
        with torch.autocast(self.weight_u.device.type, enabled=False):
            if self.training and torch.is_grad_enabled():
                self._refine_singular_vectors()
            # Copies, since the next pass changes the vectors before this one's backward may run.
            left = self.weight_u.clone()
            right = self.weight_v.clone()
            return self.weight_orig * left.dot(self.weight_orig.flatten(1) @ right).reciprocal()

    @torch.no_grad()
    def _refine_singular_vectors(self) -> None:
        matrix = self.weight_orig.flatten(1)
        self.weight_v.copy_(F.normalize(self.weight_u @ matrix, dim=0))
        self.weight_u.copy_(F.normalize(matrix @ self.weight_v, dim=0))


class Convolution(_NormalisedWeights):
    """A convolution along the last axis, padded so that only its stride changes the length."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        norm: Norm = "weight",
    ) -> None:
        super().__init__((outputs, inputs // groups, size), outputs if bias else 0, norm)
        self.stride = stride
        self.dilation = dilation
        self.groups = groups
        self.padding = dilation * (size - 1) // 2

    def forward(self, x: Tensor, weights: Weights | None = None) -> Tensor:
        """Convolve ``(batch, channels, time)``, or each row of ``(batch, channels, rows, time)``.

        ``weights`` are its own, from ``weights_of``.
        """
        kernel, bias = weights or (self.kernel(), self.bias)
        if x.ndim == 3:
            return F.conv1d(x, kernel, bias, self.stride, self.padding, self.dilation, self.groups)
        is_one_row = x.shape[2] == 1 and self.dilation == 1
        if is_one_row and folded_convolution.pays(x, kernel, self.stride, self.groups):
            return folded_convolution.convolve(x, kernel, bias, self.stride, self.groups)
        if x.is_cpu and kernel.numel() >= _LARGE_KERNEL:
            x = x.contiguous()
        return F.conv2d(
            x,
            kernel[:, :, None],
            bias,
            stride=(1, self.stride),
            padding=(0, self.padding),
            dilation=(1, self.dilation),
            groups=self.groups,
        )


def weights_of(layers: Iterable[nn.Module]) -> dict[nn.Module, Weights]:
    """Compute the weights of the convolutions among ``layers``, in autocast's dtype.

    They must have biases. All are cast by one call, and several inputs may share them.
    """
    convs = [layer for layer in layers if isinstance(layer, Convolution)]
    biases = [conv.bias for conv in convs if conv.bias is not None]
    lowered = casts.for_matmuls([*(conv.kernel() for conv in convs), *biases])
    pairs = zip(lowered[: len(convs)], lowered[len(convs) :], strict=True)
    return dict(zip(convs, pairs, strict=True))


class Upsampling(_NormalisedWeights):
    """A transposed convolution that makes the last axis exactly ``stride`` times as long."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, norm: Norm) -> None:
        super().__init__((inputs, outputs, size), outputs, norm)
        self.stride = stride
        self.padding, self.surplus = divmod(size - stride, 2)

    def forward(self, x: Tensor) -> Tensor:
        """Upsample ``(batch, channels, time)`` or ``(batch, channels, 1, time)``."""
        if x.ndim == 3:
            x = F.conv_transpose1d(x, self.kernel(), self.bias, self.stride, self.padding)
        else:
            kernel = self.kernel()[:, :, None]
            x = F.conv_transpose2d(x, kernel, self.bias, (1, self.stride), (0, self.padding))
        return x[..., : -self.surplus] if self.surplus else x
