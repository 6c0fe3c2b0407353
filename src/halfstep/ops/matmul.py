"""A few rows times one matrix, many times over."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.runtime.system.hardware import processor
from halfstep.runtime.trees import HALF_TYPES

_PACK_FROM_ELEMENTS = 1 << 15


class PackedMatmul:
    """``x @ weight.T + bias`` without autograd, in the weight's type.

    BLAS rearranges the matrix for its kernel at every call, which with 16 rows takes several times
    as long as multiplying. So on a CPU it is rearranged once. Half precision that the processor
    lacks is widened once too. Call it with autograd off: if a gradient might follow, oneDNN gives a
    rearranged matrix to its reference kernel, which is hundreds of times slower.
    """

    def __init__(self, weight: Tensor, rows: int, bias: Tensor | None = None) -> None:
        self._dtype = weight.dtype
        self._is_packed = (
            weight.is_cpu
            and rows > 1
            and weight.dtype != torch.float64
            and weight.numel() >= _PACK_FROM_ELEMENTS
            and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        )
        self._widens = weight.is_cpu and weight.dtype in HALF_TYPES
        self._widens &= not (
            self._widens and self._is_packed and processor().multiplies(self._dtype)
        )
        weight = weight.detach().float() if self._widens else weight.detach()
        self._bias = None if bias is None else bias.detach().to(weight.dtype).contiguous()
        if self._is_packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
            self._multiply = torch.ops.mkldnn._linear_pointwise.default
        else:
            self._weight = weight if bias is not None else weight.T

    def __call__(self, x: Tensor) -> Tensor:
        x = x.float() if self._widens else x
        if self._is_packed:
            out: Tensor = self._multiply(x, self._weight, self._bias, "none", [], "")
        elif self._bias is None:
            out = x.mm(self._weight)
        else:
            out = F.linear(x, self._weight, self._bias)
        return out.to(self._dtype) if self._widens else out
