"""PyTorch's flags that let fp32 matmuls, convolutions and recurrent layers round their inputs.

There are two sets. The old are ``set_float32_matmul_precision`` and ``allow_tf32``. PyTorch 2.9
added ``fp32_precision``, for each operation of a backend, where "none" inherits the backend's and
then the global value. Kernels obey the new flags, and reading an old one raises while the two sets
disagree. The user may have set any mix of them, and the code in a step may read either.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

_HAS_NEW_FLAGS = hasattr(torch.backends, "fp32_precision")
_EXACT = ("ieee", "none")


class Tf32Use(NamedTuple):
    """Which of a GPU's kernels use TF32."""

    matmul: bool
    convolution: bool
    recurrent: bool


class _Flags(NamedTuple):
    """The values of both sets of flags."""

    matmul_precision: str
    cudnn_allows_tf32: bool
    new: list[str]
    """In the order of ``_cuda_operations`` and then ``_cpu_operations``."""


def in_use() -> Tf32Use:
    """Return which of a GPU's kernels the flags allow TF32 at present."""
    if _HAS_NEW_FLAGS:
        return Tf32Use(*(operation.fp32_precision == "tf32" for operation in _cuda_operations()))
    for_cudnn = torch.backends.cudnn.allow_tf32
    return Tf32Use(torch.backends.cuda.matmul.allow_tf32, for_cudnn, for_cudnn)


def cpu_may_round() -> bool:
    """Return whether the flags let oneDNN compute fp32 in bf16 or TF32, as "medium" does."""
    if _HAS_NEW_FLAGS:
        return any(operation.fp32_precision not in _EXACT for operation in _cpu_operations())
    return torch.get_float32_matmul_precision() != "highest"


@contextmanager
def cuda_tf32(enabled: bool) -> Iterator[None]:
    """Turn TF32 on or off inside the block, for cuBLAS and cuDNN. A CPU computes in full fp32."""
    before = _read_and_clobber()
    on_cuda = ["tf32" if enabled else "ieee" for _ in _cuda_operations()]
    on_cpu = ["ieee" for _ in _cpu_operations()]
    try:
        _write(_Flags("high" if enabled else "highest", enabled, on_cuda + on_cpu))
        yield
    finally:
        _write(before)


def _cuda_operations() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn] if _HAS_NEW_FLAGS else []


def _cpu_operations() -> list[Any]:
    onednn: Any = torch.backends.mkldnn
    return [onednn.matmul, onednn.conv, onednn.rnn] if _HAS_NEW_FLAGS else []


def _read_and_clobber() -> _Flags:
    """Read all flags. The old ones can be read only by setting the new ones to suit them."""
    operations = _cuda_operations() + _cpu_operations()
    new = [operation.fp32_precision for operation in operations]
    for operation in operations:
        operation.fp32_precision = "ieee"  # which suits any matmul precision
    matmul_precision = torch.get_float32_matmul_precision()

    for operation in _cuda_operations():
        operation.fp32_precision = "tf32"
    try:
        cudnn_allows_tf32 = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # since it disagrees with them
        cudnn_allows_tf32 = False
    return _Flags(matmul_precision, cudnn_allows_tf32, new)


def _write(flags: _Flags) -> None:
    """Set the old flags, and then the new ones, which those have overwritten."""
    torch.set_float32_matmul_precision(flags.matmul_precision)
    torch.backends.cudnn.allow_tf32 = flags.cudnn_allows_tf32
    for operation, value in zip(_cuda_operations() + _cpu_operations(), flags.new, strict=True):
        # Whether a value was inherited cannot be read, so it is inherited if that gives the same.
        operation.fp32_precision = "none"
        if operation.fp32_precision != value:
            operation.fp32_precision = value
