"""What this machine is, and which device to train on."""

import ctypes
import functools
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from halfstep.runtime.errors import UsageError
from halfstep.runtime.version import VERSION


@dataclass(frozen=True)
class Processor:
    name: str
    flags: frozenset[str]

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether it has instructions for matrix products in this half type."""
        needed = {torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"}, torch.float16: {"amx_fp16"}}
        return bool(self.flags & needed[dtype]) and torch.backends.mkldnn.is_available()


@functools.cache
def processor() -> Processor:
    fields: dict[str, str] = {}
    if (info := Path("/proc/cpuinfo")).exists():
        for line in info.read_text().split("\n\n")[0].splitlines():
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    name = fields.get("model name") or platform.processor() or platform.machine()
    if family := fields.get("cpu family"):
        name += f" (family {family}, model {fields.get('model')})"
    return Processor(name, frozenset((fields.get("flags") or fields.get("Features", "")).split()))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return processor().name if device.type == "cpu" else device.type


def describe(device: torch.device) -> dict[str, str | int]:
    """The hardware and software that a figure was measured on."""
    return {
        "device": device_name(device),
        "threads": torch.get_num_threads(),
        "halfstep": VERSION,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def pick_device(name: str | None) -> torch.device:
    """The named device, or this process's GPU if there is one, or the CPU."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(str(name))
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"Cannot run on device '{name}'. Use cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise UsageError(
            f"GPU {index} is needed, but PyTorch {torch.__version__} sees "
            f"{torch.cuda.device_count()}. Check CUDA_VISIBLE_DEVICES and --devices, install a "
            "CUDA build of PyTorch, or pass --device cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def tune_process() -> None:
    """Settings for a process that halfstep owns. Call it before torch starts its threads.

    By default glibc hands large blocks back to the kernel, and every step then pays a page fault
    for each 4 kB of its activations. And a CPU computes far more slowly with numbers under 1e-38,
    which a softmax makes many of, so those count as zero.
    """
    torch.set_flush_denormal(True)
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
