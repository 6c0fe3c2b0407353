"""How the built-in fast paths depend on each other. Paths are given by name."""

from collections.abc import Collection, Iterable, Sequence

from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.cuda.kernels import OPTIONAL_PATHS, TRITON

WHOLE_PASS = (FIXED_SHAPES.name, GRAPHS.name)
"""These go together: a graph needs fixed shapes, and without a graph their padding only costs."""


def in_order(names: Iterable[str]) -> list[str]:
    """List the paths so that each comes after those that it may need.

    >>> in_order(["CUDA graphs", "Triton attention", "Triton kernels"])
    ['Triton kernels', 'Triton attention', 'CUDA graphs']
    """
    given = list(names)
    dependent = (*OPTIONAL_PATHS, *WHOLE_PASS)
    independent = [name for name in given if name not in dependent]
    return independent + [name for name in dependent if name in given]


def without(names: Collection[str], unwanted: str) -> list[str]:
    """List the paths that are left when one goes, and those that may need it go with it.

    A pass that offers Triton kernels may wait for the device without them, which no graph can.

    >>> paths = ["Triton kernels", "fused layers", "fixed shapes", "CUDA graphs"]
    >>> without(paths, "fused layers")
    ['Triton kernels', 'fixed shapes', 'CUDA graphs']
    >>> without(paths, "Triton kernels")
    []
    """
    leaving = {unwanted}
    if unwanted in (*WHOLE_PASS, TRITON.name):
        leaving.update(WHOLE_PASS)
    if unwanted == TRITON.name:
        leaving.update(OPTIONAL_PATHS)
    return [name for name in names if name not in leaving]


def describe(names: Sequence[str]) -> str:
    """Name the paths in a message.

    >>> describe(["fused attention", "fixed shapes", "CUDA graphs"])
    'fused attention, fixed shapes and CUDA graphs'
    """
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last
