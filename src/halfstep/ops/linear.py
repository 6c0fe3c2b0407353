"""Linear layers on a GPU in few kernels: several that read one input, with peft's LoRA or without.

The reference implementation is calling each layer.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.fusion import can_fuse
from halfstep.runtime.autocast import to_autocast_dtype
from halfstep.runtime.patching import is_intercepted

_JOINED_ON = {"cuda", "meta"}
_ADAPTER = "default"
"""peft's name for a layer's only adapter."""


def linear(x: Tensor, layer: nn.Module) -> Tensor:
    """Apply one layer to ``(..., inputs)``."""
    [output] = project(x, layer)
    return output


def project(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Apply layers to ``(..., inputs)``. Their results are joined in one if they can be."""
    if can_join(x, *layers):
        return [Joined(*layers)(x)]
    return [layer(x) for layer in layers]


def can_join(x: Tensor, *layers: nn.Module) -> bool:
    """Return whether ``Joined`` may stand in for these layers, which a pin or a hook forbids."""
    if x.device.type not in _JOINED_ON:
        return False
    if any(is_intercepted(part) for layer in layers for part in layer.modules()):
        return False
    return all(type(layer) is nn.Linear for layer in layers) or all(map(_has_adapter, layers))


class Joined:
    """Layers that share each matmul, in autocast's dtype."""

    def __init__(self, *layers: Any) -> None:
        self._adapted = [layer for layer in layers if _has_adapter(layer)]
        self.weights = to_autocast_dtype(*(layer.weight for layer in layers))
        self.biases = [
            weight.new_zeros(len(weight)) if layer.bias is None else layer.bias
            for layer, weight in zip(layers, self.weights, strict=True)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        """Map ``(..., inputs)`` to all the layers' outputs, side by side."""
        [rows] = to_autocast_dtype(x.flatten(0, -2))
        output = _affine(rows, _stacked(*self.weights), _stacked(*self.biases))
        if self._adapted:
            self._add_adapters(output, rows)
        return torch.unflatten(output, 0, x.shape[:-1])

    def _add_adapters(self, output: Tensor, rows: Tensor) -> None:
        """Add inside the matmul. peft passes over the output thrice, and widens the input."""
        down = _stacked(*(layer.lora_A[_ADAPTER].weight for layer in self._adapted))
        ups = to_autocast_dtype(*(layer.lora_B[_ADAPTER].weight for layer in self._adapted))
        up = ups[0] if len(ups) == 1 else torch.block_diag(*ups)
        output.addmm_(F.linear(rows, down), up.T, alpha=self._adapted[0].scaling[_ADAPTER])


def _affine(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if not (bias.requires_grad and can_fuse(rows)):
        return F.linear(rows, weight, bias)
    from halfstep.ops.linear_kernels import Linear

    output: Tensor = Linear.apply(rows, weight, bias)  # type: ignore[no-untyped-call]
    return output


def _has_adapter(layer: nn.Module) -> bool:
    """Tell whether it is peft's layer. halfstep gives them all one scale, and no dropout."""
    return hasattr(layer, "lora_A")


def _stacked(*tensors: Tensor) -> Tensor:
    tensors = to_autocast_dtype(*tensors)
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
