"""What this machine is, and which device to train on."""

import ctypes
import functools
import os
import platform
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from halfstep.runtime.errors import UsageError
from halfstep.runtime.version import VERSION

_CPUINFO = Path("/proc/cpuinfo")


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
    try:
        first_core = _CPUINFO.read_text("utf-8", "replace").split("\n\n")[0]
    except OSError:
        return _processor_without_proc()
    parts = (line.partition(":") for line in first_core.splitlines())
    fields = {key.strip(): value.strip() for key, _, value in parts}
    name = fields.get("model name") or platform.processor() or platform.machine()
    if family := fields.get("cpu family"):
        name += f" (family {family}, model {fields.get('model')})"
    return Processor(name, frozenset((fields.get("flags") or fields.get("Features", "")).split()))


def _processor_without_proc() -> Processor:
    """Windows and macOS. PyTorch has asked an x86 processor for its instructions itself."""
    name = platform.processor() or platform.machine()
    if sys.platform == "darwin":  # where that is just "arm"
        with suppress(OSError, subprocess.CalledProcessError):
            query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            name = subprocess.check_output(query, encoding="utf-8").strip()
    tests = {f: getattr(torch.cpu, f"_is_{f}_supported", None) for f in ("avx512_bf16", "amx_fp16")}
    return Processor(name, frozenset(flag for flag, test in tests.items() if test and test()))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return f"{processor().name} GPU"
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
    """The named device, or this process's CUDA GPU if there is one, or the CPU.

    Apple's GPU must be named: its results have never been compared with a CPU's.
    """
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(str(name))
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda", "mps"):
        raise UsageError(f"Cannot run on device '{name}'. Use cpu, cuda, cuda:N or mps.")
    if device.type == "mps" and (device.index or not torch.backends.mps.is_available()):
        raise UsageError(
            f"PyTorch {torch.__version__} sees no device '{name}'. It takes a Mac with Apple "
            "silicon and an arm64 Python, which have one: mps. Elsewhere, pass --device cpu."
        )
    if device.type != "cuda":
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
    elif device.type == "mps":
        torch.mps.synchronize()


def _glibc() -> ctypes.CDLL | None:
    is_glibc = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
    return ctypes.CDLL(None) if is_glibc else None


def return_freed_memory() -> None:
    """Now and then, or what was kept from the trial and from holes in the heap would add up."""
    if libc := _glibc():
        libc.malloc_trim(0)


def tune_process() -> None:
    """Settings for a process that halfstep owns. Call it before torch starts its threads.

    By default glibc hands large blocks back to the kernel, and every step then pays a page fault
    for each 4 kB of its activations. And a CPU computes far more slowly with numbers under 1e-38,
    which a softmax makes many of, so those count as zero. oneDNN keeps a kernel for each shape
    that it has seen. Most of ours never come again, so it keeps half as many as by default: enough
    for a decoder's products at each number of rows.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "512")
    for dtype in (np.float32, np.float64):
        np.finfo(dtype)  # NumPy 1 works these out once, and warns if denormals are zero by then
    torch.set_flush_denormal(True)
    if libc := _glibc():
        trim_threshold, mmap_max = -1, -4
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
