"""How the steps of a recurrent layer are divided among a GPU's programs."""

from typing import NamedTuple

from torch import Tensor

from halfstep.ops import fusion


class Tiling(NamedTuple):
    """The sizes of one program of ``loop_kernels``."""

    rows: int
    units: int
    depth: int = 0
    """The elements that its matmul sums at a time. With 0, the matmul is left to cuBLAS."""
    splits: int = 1
    warps: int = 4
    stages: int = 3
    overlaps: bool = False
    persists: bool = False


CELL_ONLY = Tiling(rows=4, units=64)


def choose(weights: Tensor, rows: int, is_backward: bool) -> Tiling:
    """Choose the tiling for ``weights (directions, gates * width, width)``."""
    if not fusion.has_tensor_cores(weights):
        return CELL_ONLY
    depth = 256 // weights.element_size()
    return Tiling(rows=16 if rows <= 32 else 32, units=16, depth=depth)
