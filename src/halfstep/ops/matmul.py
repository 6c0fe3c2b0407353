"""A matmul of a few rows by one matrix, many times over. Its reference is ``F.linear``."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.runtime import torch_compat
from halfstep.runtime.system.hardware import processor
from halfstep.runtime.trees import HALF_TYPES

_PACK_FROM_ELEMENTS = 1 << 15
_MANY_ROWS = 128
"""Beyond this many, packing is a small part of a call, and BLAS has the faster fp32 kernel."""


class PackedMatmul:
    """Computes ``x @ weight.T + bias`` without autograd, in the weight's dtype.

    BLAS packs the matrix into its kernel's layout at every call, which with 16 rows takes several
    times as long as multiplying. So on a CPU it is packed once, for inputs of about ``rows`` rows.
    Half precision that the processor lacks is converted to fp32 once too.

    Call it with autograd off: if a gradient might follow, oneDNN gives a packed matrix to its
    reference kernel, which is hundreds of times slower.
    """

    def __init__(self, weight: Tensor, rows: int, bias: Tensor | None = None) -> None:
        self._dtype = weight.dtype
        self._is_packed = _gains_by_packing(weight, rows)
        self._computes_in_fp32 = False
        if weight.is_cpu and weight.dtype in HALF_TYPES:
            has_half_kernel = self._is_packed and processor().has_matmul_instructions(weight.dtype)
            self._computes_in_fp32 = not has_half_kernel

        weight = weight.detach()
        if self._computes_in_fp32:
            weight = weight.float()
        self._bias = None if bias is None else bias.detach().to(weight.dtype).contiguous()
        if self._is_packed:
            self._weight = torch_compat.onednn_pack(weight.contiguous(), rows)
        elif bias is None:
            self._weight = weight.T  # as ``mm`` takes it
        else:
            self._weight = weight

    def __call__(self, x: Tensor) -> Tensor:
        """Map ``(rows, inputs)`` to ``(rows, outputs)``."""
        if self._computes_in_fp32:
            x = x.float()
        if self._is_packed:
            output = torch_compat.onednn_linear(x, self._weight, self._bias)
        elif self._bias is None:
            output = x.mm(self._weight)
        else:
            output = F.linear(x, self._weight, self._bias)
        return output.to(self._dtype) if self._computes_in_fp32 else output


def _gains_by_packing(weight: Tensor, rows: int) -> bool:
    if not (weight.is_cpu and torch_compat.has_onednn_packing()):
        return False
    if weight.dtype == torch.float32 and rows > _MANY_ROWS and not processor().has_slow_blas:
        return False
    return rows > 1 and weight.dtype != torch.float64 and weight.numel() >= _PACK_FROM_ELEMENTS
