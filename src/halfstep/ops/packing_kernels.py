"""``Packing``'s gather as one Triton kernel. PyTorch takes two, the second to write the zeros."""

import triton
import triton.language as tl
from torch import Tensor

from halfstep.runtime.cuda import kernels

_ROWS = 8
_COLUMNS = 256


def gather(rows: Tensor, indices: Tensor, is_zero: Tensor) -> Tensor:
    """Copy ``rows[indices]``, with zeros where ``is_zero``."""
    result = rows.new_empty(len(indices), *rows.shape[1:])
    width = rows.numel() // len(rows)
    grid = (triton.cdiv(len(indices), _ROWS), triton.cdiv(width, _COLUMNS))
    arguments = (rows.contiguous(), result, indices, is_zero, len(indices), width)
    kernels.launch(gather_rows, grid, *arguments, ROWS=_ROWS, COLUMNS=_COLUMNS)
    return result


@triton.jit(do_not_specialize=["indices", "is_zero", "count"])
def gather_rows(
    rows, result, indices, is_zero, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Write one tile of the result."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_inside = (row < count) & (column < width)
    source = tl.load(indices + row, row < count, 0)
    is_copied = tl.load(is_zero + row, row < count, 1) == 0
    values = tl.load(rows + source * width + column, is_inside & is_copied, 0.0)
    tl.store(result + row * width + column, values, is_inside)
