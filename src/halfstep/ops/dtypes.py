"""The dtype in which kernels sum and carry state."""

import torch


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    """Return fp32 for a half-precision dtype, and leave fp32 and fp64 as they are."""
    return torch.promote_types(dtype, torch.float32)
