"""This process's peak memory: resident on a CPU, as Linux counts it, and reserved on a GPU."""

import re
from contextlib import suppress
from pathlib import Path

import torch

_RESET_PEAK_RESIDENT = "5"
"""The command for ``/proc/self/clear_refs``."""


def reset_peak(device: str) -> None:
    """Forget the peak so far, so that trying other precisions at the start does not count."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK_RESIDENT)


def peak_bytes(device: str) -> float:
    """Return the peak since the last reset, or NaN on a CPU under a system other than Linux."""
    if device == "cuda":
        return torch.cuda.max_memory_reserved()
    try:
        status = Path("/proc/self/status").read_text()
    except OSError:
        return float("nan")
    kilobytes = re.search(r"VmHWM:\s*(\d+)", status)[1]
    return 1024 * int(kilobytes)
