"""Single operators that have no public function: weight norm, and those of oneDNN, for example."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from halfstep.runtime.torch_compat.lookup import find

Operator: TypeAlias = Any
"""One overload of an ATen operator, such as ``torch.ops.aten.mm.default``. Its class is private."""


def aten_operator(name: str) -> Operator | None:
    """Return the ATen operator ``"name"`` or ``"name.overload"``, if this PyTorch has it."""
    packet, _, overload = name.partition(".")
    return find(f"torch:ops.aten.{packet}.{overload or 'default'}")


def cpu_attention_forward() -> Operator | None:
    """Return the operator behind ``scaled_dot_product_attention`` on a CPU, if there is one."""
    return aten_operator("_scaled_dot_product_flash_attention_for_cpu")


def cpu_attention_backward() -> Operator | None:
    """Return the backward operator of ``cpu_attention_forward``, if there is one."""
    return aten_operator("_scaled_dot_product_flash_attention_for_cpu_backward")


def weight_norm(direction: Tensor, gains: Tensor) -> Tensor:
    """Scale each ``direction[i]`` to the L2 norm ``gains[i]``, in one pass over the weights."""
    fused = find("torch:_weight_norm")
    if fused is None:
        norms = torch.linalg.vector_norm(direction.flatten(1), dim=1).view_as(gains)
        scaled: Tensor = direction * (gains / norms)
    else:
        scaled = fused(direction, gains, 0)
    return scaled


def softmax_backward(grad: Tensor, probabilities: Tensor, dim: int) -> Tensor:
    """Return the gradient of a softmax's input, from that of its output ``probabilities``."""
    backward = find("torch:ops.aten._softmax_backward_data")
    if backward is None:
        return probabilities * (grad - (grad * probabilities).sum(dim, keepdim=True))
    grad_input: Tensor = backward(grad, probabilities, dim, grad.dtype)
    return grad_input


_ONEDNN_LINEAR = "torch:ops.mkldnn._linear_pointwise.default"
_ONEDNN_PACK = "torch:ops.mkldnn._reorder_linear_weight"


def has_onednn_linear() -> bool:
    """Return whether ``onednn_linear`` can be called. If not, use a plain matmul."""
    return find(_ONEDNN_LINEAR) is not None


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute ``x @ weight.T + bias`` with oneDNN. The weight may be packed."""
    output: Tensor = find(_ONEDNN_LINEAR)(x, weight, bias, "none", [], "")  # no activation
    return output


def has_onednn_packing() -> bool:
    """Return whether ``onednn_pack`` and ``onednn_linear`` can both be called."""
    return has_onednn_linear() and find(_ONEDNN_PACK) is not None


def onednn_pack(weight: Tensor, rows: int) -> Tensor:
    """Rearrange a contiguous ``(out, in)`` weight for oneDNN's kernel for inputs of ``rows``."""
    packed: Tensor = find(_ONEDNN_PACK)(weight, rows)
    return packed
