"""This process's peak memory: resident on a CPU, as Linux counts it, and reserved on a GPU."""

import re
from contextlib import suppress
from pathlib import Path

import torch


def forget_peak(device: str) -> None:
    """So that trying other precisions at the start does not count."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_reserved()
    with suppress(OSError):
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return float("nan")
