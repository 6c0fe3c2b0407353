"""Building and loading ``device.cpp``, without which PyTorch's C++ core refuses CUDA tensors."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("device.cpp")


def why_unavailable() -> str | None:
    """Say what this machine lacks for a fake GPU, if anything."""
    if sys.platform != "linux":
        return "the fake GPU needs Linux"
    if shutil.which("c++") is None:
        return "the fake GPU needs a C++ compiler"
    return None


@contextmanager
def plugged_in() -> Iterator[None]:
    """Give PyTorch one CUDA device inside the block, whose backward passes run in this thread."""
    library = _library()
    # Autograd counts the devices in its first pass, and would start a thread for this one.
    with torch.enable_grad():
        torch.ones((), requires_grad=True).backward()
    library.plug_in()
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        library.unplug()


@functools.cache
def _library() -> ctypes.CDLL:
    """Load the library. It is compiled once for each version of PyTorch, in a few seconds."""
    digest = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()
    library = _SOURCE.parent / "__pycache__" / f"device-{digest[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")  # tests run side by side
        _compile(unfinished)
        unfinished.replace(library)
    return ctypes.CDLL(str(library))


def _compile(library: Path) -> None:
    folder = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{folder / 'include'}"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    libraries = [f"-L{folder / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(["c++", *flags, _SOURCE, *libraries, "-o", library], check=True)
