"""Layerdrop (Fan et al., 2020), which skips whole layers at random in training."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halfstep.ops.fusion import can_fuse

KeptLayers = Sequence[bool] | Tensor
"""Whether each layer is kept. With a tensor all layers run, as a CUDA graph needs."""


def draw(layers: int, probability: float) -> tuple[bool, ...]:
    """Draw which layers are kept, from Python's generator."""
    return tuple(random.random() >= probability for _ in range(layers))


def as_graph_input(kept: KeptLayers, probability: float) -> KeptLayers:
    """Make the draws a tensor, unless they are the same for every batch."""
    return torch.from_numpy(np.array(kept)) if probability else kept


def dropped(layers: Iterable[nn.Module], kept: KeptLayers) -> list[nn.Module]:
    """List the layers that are not kept."""
    return [layer for layer, is_kept in zip(layers, kept, strict=True) if not is_kept]


def run_layers(layers: Iterable[nn.Module], kept: KeptLayers, x: Tensor, *arguments: Any) -> Tensor:
    """Pass ``x`` through the layers that are kept. Each also gets the ``arguments``."""
    for index, layer in enumerate(layers):
        if isinstance(kept, Tensor):
            x = _run_and_choose(layer, kept[index], x, arguments)
        elif kept[index]:
            x = layer(x, *arguments)
    return x


def _run_and_choose(
    layer: nn.Module, is_kept: Tensor, x: Tensor, arguments: Sequence[Any]
) -> Tensor:
    if not can_fuse(x):
        return torch.where(is_kept, layer(x, *arguments), x)
    from halfstep.ops import layerdrop_kernels

    return layerdrop_kernels.run_layer(lambda x: layer(x, *arguments), is_kept, x)
