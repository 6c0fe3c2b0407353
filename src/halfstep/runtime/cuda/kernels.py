"""Launching Triton kernels. Triton comes with PyTorch's CUDA builds for Linux, and is optional.

A kernel's module imports Triton at its top, so it is itself imported only while ``TRITON`` is on.
"""

from typing import Any

from halfstep.runtime.fast_paths import FastPath

TRITON = FastPath("Triton kernels")


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Queue a kernel on the current stream. Every kernel of halfstep is launched by this call."""
    kernel[grid](*arguments, **constants)
