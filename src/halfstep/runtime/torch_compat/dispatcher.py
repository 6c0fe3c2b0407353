"""Registering kernels of our own in PyTorch's dispatcher, for a CPU's matmuls and autocast."""

import functools
from typing import Any, TypeAlias

import torch

from halfstep.runtime.torch_compat.lookup import Feature, find
from halfstep.runtime.torch_compat.operators import Operator

DispatchKeys: TypeAlias = Any
"""The set of keys by which PyTorch's dispatcher picks a kernel. Its class is private."""


_KEYS_AFTER = "torch:_C._dispatch_keyset_full_after"
_BACKEND_SELECT_KEY = "torch:_C.DispatchKey.BackendSelect"
_AUTOCAST_CPU_KEY = "torch:_C.DispatchKey.AutocastCPU"
_HAS_KERNEL = "torch:_C._dispatch_has_kernel_for_dispatch_key"
_DESTROY_LIBRARY = "torch:library.Library._destroy"

CPU_MATMUL_KERNELS = Feature(
    "halfstep's own CPU matmuls",
    (_KEYS_AFTER, _BACKEND_SELECT_KEY, _DESTROY_LIBRARY),
)
REHEARSAL = Feature(
    "emulating a GPU's precision on a CPU",
    (*CPU_MATMUL_KERNELS.paths, _AUTOCAST_CPU_KEY, _HAS_KERNEL),
)

# The private operators in CUDA's autocast lists. One that is missing needs no rule.
PRIVATE_FP32_OPERATORS = (
    "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
)
PRIVATE_HALF_OPERATORS = ("_convolution",)


CUSTOM_FWD_CAST = "_cast"
"""The function in ``torch.amp.autocast_mode`` with which ``custom_fwd`` casts its inputs."""


def is_autocast_region_enabled(region: torch.autocast) -> bool:
    """Return whether the region turns autocast on, or whether that cannot be told."""
    return bool(getattr(region, "_enabled", True))


@functools.cache
def keys_after_backend_select() -> DispatchKeys:
    """Return the keys that lead to PyTorch's own kernels. Needs ``CPU_MATMUL_KERNELS``."""
    return find(_KEYS_AFTER)(find(_BACKEND_SELECT_KEY))


def unregister_kernels(library: torch.library.Library) -> None:
    """Take the library's kernels out of the dispatcher at once. Needs ``CPU_MATMUL_KERNELS``."""
    find(_DESTROY_LIBRARY)(library)


def without_cpu_autocast_key(keys: DispatchKeys) -> DispatchKeys:
    """Return the keys that pass a call on, past CPU autocast. Needs ``REHEARSAL``."""
    return keys.remove(find(_AUTOCAST_CPU_KEY))


def has_cpu_autocast_rule(operator: Operator) -> bool:
    """Return whether CPU autocast already has a kernel for the operator. Needs ``REHEARSAL``."""
    return bool(find(_HAS_KERNEL)(operator.name(), "AutocastCPU"))
