"""Compiles Triton kernels for GPUs that are not there, and prints what each needs.

    python tests/gpu/compile_kernels.py [WORKLOAD ...] [--capabilities 75 90] [--json]

It is a process of its own, since kernels that were defined for the interpreter cannot be compiled.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from kernel_workloads import WORKLOADS, launches_of

from halfstep.runtime.cuda.kernels import COMPILER_OPTIONS

CAPABILITIES = (75, 80, 86, 89, 90, 100)
_WARP_THREADS = 32


class Usage(NamedTuple):
    """What one compiled kernel needs of a GPU."""

    kernel: str
    constants: str
    capability: int
    registers: int
    spilled_bytes: int
    shared_bytes: int


class _AbsentGpu:
    """Stands in for Triton's driver, so that Triton specialises a launch as it would on a GPU."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, _WARP_THREADS)


def usages(launches, capability):
    """Compile each distinct launch for one compute capability."""
    import triton

    triton.runtime.driver.set_active(_AbsentGpu(capability))
    found = {}
    for kernel, grid, arguments, constants in launches:
        compiled = kernel.warmup(*arguments, grid=grid, **constants, **COMPILER_OPTIONS)
        if compiled.hash in found:
            continue
        resources = _resources(compiled.asm["cubin"])
        found[compiled.hash] = Usage(
            kernel=kernel.__name__,
            constants=" ".join(f"{name}={value}" for name, value in constants.items()),
            capability=capability,
            registers=resources["REG"],
            spilled_bytes=resources["STACK"] + resources["LOCAL"],
            shared_bytes=compiled.metadata.shared,
        )
    return list(found.values())


def _resources(cubin):
    """Read a binary's figures by name, with the disassembler that comes with Triton."""
    import triton

    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([cuobjdump, "-res-usage", file.name], text=True)
    return {name: int(figure) for name, figure in re.findall(r"([A-Z]+):(\d+)", listing)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--capabilities", nargs="+", type=int, default=CAPABILITIES)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    os.environ.pop("TRITON_INTERPRET", None)
    launches = [launch for name in options.workloads for launch in launches_of(name)]
    for capability in options.capabilities:
        for usage in usages(launches, capability):
            print(json.dumps(usage) if options.json else usage, flush=True)


if __name__ == "__main__":
    main()
