"""Launching Triton kernels. Triton comes with PyTorch's CUDA builds for Linux, and is optional.

A kernel's module imports Triton at its top, so it is itself imported only while ``TRITON`` is on.
"""

import importlib
import importlib.util
import subprocess
from typing import Any

import torch
from torch import Tensor

from halfstep.runtime.errors import first_line
from halfstep.runtime.fast_paths import FastPath

TRITON = FastPath("Triton kernels")
"""The kernels that a CUDA graph may need, since they take lengths on the device."""
FUSED_LAYERS = FastPath("fused layers")
TRITON_ATTENTION = FastPath("Triton attention")

OPTIONAL_PATHS = (FUSED_LAYERS.name, TRITON_ATTENTION.name)
"""These only save time, so each can be dropped alone. They count only while ``TRITON`` is on."""
KERNEL_PATHS = frozenset({TRITON.name, *OPTIONAL_PATHS})

COMPILER_OPTIONS = {"enable_fp_fusion": True}
"""Fused multiply-adds. Triton 3.9 warns unless it is told, and its successor does without them."""

_OLDEST_CAPABILITY = (7, 0)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Queue a kernel on the current stream of its tensors' device. All of halfstep's go by this."""
    tensor = next(argument for argument in arguments if isinstance(argument, Tensor))
    with torch.cuda.device_of(tensor):  # Triton always launches on the current device
        kernel[grid](*arguments, **constants, **COMPILER_OPTIONS)


def unavailable_reason(device: torch.device) -> str | None:
    """Return why no kernel can run here, to follow "Going on without Triton kernels:", or None."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    try:
        triton = importlib.import_module("triton")
    except Exception as error:
        return f'importing Triton raised "{first_line(error)}"'
    if device.type != "cuda":
        return None  # for the interpreter
    if torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY:
        return "this GPU is older than any that Triton supports"
    return _driver_failure(triton)


def _driver_failure(triton: Any) -> str | None:
    """Start Triton's driver, which builds a Python extension when it is first used on a machine."""
    try:
        triton.runtime.driver.active.get_current_target()
    except subprocess.CalledProcessError:
        return "Triton could not build its launcher, which needs Python's headers (python3-dev)"
    except Exception as error:
        if "C compiler" in str(error):
            return "Triton needs a C compiler, and found none (install gcc, or set CC)"
        return f'starting Triton raised "{first_line(error)}"'
    return None
