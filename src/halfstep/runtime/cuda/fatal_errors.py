"""CUDA's sticky errors: after one, every CUDA call of the process fails, until it ends."""

import re

import torch

from halfstep.runtime.errors import first_line

# Those that a kernel causes. A broken device's, such as ECC errors, say nothing of the code.
_FAULT_OF_A_KERNEL = re.compile(
    r"illegal memory access|device-side assert|misaligned address|illegal instruction"
    r"|unspecified launch failure|invalid program counter|hardware stack error"
    r"|not supported on global/shared address space|launch timed out"
    r"|CUDA_ERROR_(ILLEGAL_|MISALIGNED_ADDRESS|ASSERT|LAUNCH_FAILED)",
    re.IGNORECASE,
)


def kernel_fault(error: BaseException, device: torch.device) -> str | None:
    """Return CUDA's words for the sticky error that ``error`` is, or that it comes of, if any.

    cuBLAS and cuDNN report one as a failure of their own, so this asks the device, which waits.
    """
    if _is_sticky(error):
        return first_line(error)
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as pending:
            return first_line(pending) if _is_sticky(pending) else None
    return None


def _is_sticky(error: BaseException) -> bool:
    # The first line only: PyTorch's advice below it speaks of device-side assertions in any error.
    return isinstance(error, RuntimeError) and bool(_FAULT_OF_A_KERNEL.search(first_line(error)))
