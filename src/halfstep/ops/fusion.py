"""When a fused Triton kernel may take the place of a model's layers."""

import torch
from torch import Tensor, nn

from halfstep.runtime import tf32
from halfstep.runtime.cuda.kernels import FUSED_LAYERS, TRITON
from halfstep.runtime.patching import is_intercepted

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_AMPERE = (8, 0)


def can_launch(x: Tensor, *layers: nn.Module | None) -> bool:
    """Return whether a kernel may read ``x`` and do the work of these layers without calling them.

    It may not if a layer is pinned or has hooks, or under ``torch.compile``, which fuses by itself.
    """
    if torch.compiler.is_compiling() or not TRITON.is_on:
        return False
    if x.dtype not in _KERNEL_DTYPES or x.numel() == 0:
        return False
    return not any(is_intercepted(layer) for layer in layers if layer is not None)


def can_fuse(x: Tensor, *layers: nn.Module | None) -> bool:
    """Do as ``can_launch`` does, for a kernel that no CUDA graph needs."""
    return can_launch(x, *layers) and FUSED_LAYERS.is_on


def has_tensor_cores(x: Tensor) -> bool:
    """Return whether Triton's matmuls of ``x`` would run on tensor cores, at the asked precision.

    They are slow without those, which Triton does not use for true fp32 or on older GPUs.
    """
    if not x.is_cuda:
        return True  # for the interpreter
    if torch.cuda.get_device_capability(x.device) < _AMPERE:
        return False
    return torch.is_autocast_enabled("cuda") or x.dtype != torch.float32 or tf32.in_use().matmul
