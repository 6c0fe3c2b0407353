"""What this machine is, and which device to train on."""

import ctypes
import functools
import math
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from halfstep.runtime import torch_compat
from halfstep.runtime.errors import UsageError
from halfstep.runtime.version import VERSION

_CPUINFO = Path("/proc/cpuinfo")
_CGROUP = Path("/sys/fs/cgroup")
_SHARED_MEMORY = Path("/dev/shm")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
"""Where cgroups 2 and 1 give the processor time that may be used in a period, and that period."""

# The flags of /proc/cpuinfo, any of which means instructions for matmuls in that dtype.
_MATMUL_FLAGS = {
    torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"},
    torch.float16: {"amx_fp16"},
}

# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_LARGEST_C_INT = 2**31 - 1


@dataclass(frozen=True)
class Processor:
    """A CPU's name and its instruction-set flags, as Linux spells them."""

    name: str
    flags: frozenset[str]

    def has_matmul_instructions(self, dtype: torch.dtype) -> bool:
        """Return whether PyTorch can use instructions for matmuls in this half-precision dtype."""
        return bool(self.flags & _MATMUL_FLAGS[dtype]) and torch.backends.mkldnn.is_available()

    @property
    def has_slow_blas(self) -> bool:
        """Whether oneDNN beats MKL at large fp32 matmuls: on AMD's, MKL leaves AVX-512 unused."""
        return "AMD" in self.name and "avx512f" in self.flags


@functools.cache
def processor() -> Processor:
    """Identify this machine's CPU."""
    try:
        first_core = _CPUINFO.read_text(encoding="utf-8", errors="replace").split("\n\n")[0]
    except OSError:
        return _processor_without_proc()
    fields = {}
    for line in first_core.splitlines():
        key, _, value = line.partition(":")
        fields[key.strip()] = value.strip()
    name = fields.get("model name") or platform.processor() or platform.machine()
    if fields.get("cpu family"):
        name += f" (family {fields['cpu family']}, model {fields.get('model')})"
    flags = fields.get("flags") or fields.get("Features", "")  # the keys on x86 and on Arm
    return Processor(name, frozenset(flags.split()))


def _processor_without_proc() -> Processor:
    """Identify the CPU on Windows and macOS, where PyTorch knows an x86's instructions."""
    name = platform.processor() or platform.machine()
    if sys.platform == "darwin":  # where that is just "arm"
        with suppress(OSError, subprocess.CalledProcessError):
            query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            name = subprocess.check_output(query, encoding="utf-8").strip()
    flags = filter(torch_compat.cpu_has_instructions, ("avx512_bf16", "amx_fp16"))
    return Processor(name, frozenset(flags))


def usable_cores() -> int:
    """Count the cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = cores or 1
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            text = " ".join((_CGROUP / name).read_text(encoding="ascii") for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def shared_memory_bytes() -> float:
    """Give the size of Linux's shared memory, which a container limits, or elsewhere infinity."""
    return shutil.disk_usage(_SHARED_MEMORY).total if _SHARED_MEMORY.is_dir() else math.inf


def device_name(device: torch.device) -> str:
    """Return the model name of the GPU or CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return f"{processor().name} GPU"
    if device.type == "cpu":
        return processor().name
    return device.type


def describe(device: torch.device) -> dict[str, str | int]:
    """Describe the hardware and software that a figure was measured on."""
    return {
        "device": device_name(device),
        "threads": torch.get_num_threads(),
        "halfstep": VERSION,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def pick_device(name: str | None) -> torch.device:
    """Return the named device, or else this process's CUDA GPU if there is one, or the CPU.

    Apple's GPU must be named: its results have never been compared with a CPU's.
    """
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(str(name))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise UsageError(f"Cannot run on device '{name}'. Use cpu, cuda, cuda:N or mps.")
    if device.type == "mps" and (device.index or not torch.backends.mps.is_available()):
        raise UsageError(
            f"PyTorch {torch.__version__} sees no device '{name}'. It takes a Mac with Apple "
            "silicon and an arm64 Python, which have one: mps. Elsewhere, pass --device cpu."
        )
    if device.type == "cuda":
        return _select_gpu(device.index)
    return device


def _select_gpu(index: int | None) -> torch.device:
    """Make a CUDA GPU the current one. Without an index, it is the one of this process's rank."""
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UsageError(
            f"GPU {index} is needed, but PyTorch {torch.__version__} sees "
            f"{torch.cuda.device_count()}. Check CUDA_VISIBLE_DEVICES and --devices, install a "
            "CUDA build of PyTorch, or pass --device cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all of its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def _glibc() -> ctypes.CDLL | None:
    is_glibc = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
    return ctypes.CDLL(None) if is_glibc else None


def return_freed_memory() -> None:
    """Hand the heap's free memory back to the system, which ``tune_process`` stops glibc doing.

    Call it now and then, or what is left from autotuning and from holes in the heap would add up.
    """
    libc = _glibc()
    if libc is not None:
        libc.malloc_trim(0)


def tune_process() -> None:
    """Tune a process that halfstep owns for speed. Call it before torch starts its threads."""
    # oneDNN keeps a kernel for each shape that it has seen. Most of ours never come again, so it
    # keeps half as many as by default: enough for a decoder's matmuls at each number of rows.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "512")

    # A CPU computes far more slowly with denormals, the numbers under 1e-38, which a softmax makes
    # many of. So those count as zero.
    for dtype in (np.float32, np.float64):
        np.finfo(dtype)  # NumPy 1 works these out once, and warns if denormals are zero by then
    torch.set_flush_denormal(True)

    # By default glibc hands large blocks back to the kernel, and every step then pays a page fault
    # for each 4 kB of its activations.
    libc = _glibc()
    if libc is not None:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _LARGEST_C_INT)
