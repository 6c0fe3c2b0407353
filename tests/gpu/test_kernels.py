"""That every Triton kernel compiles for every GPU, and what is said where Triton cannot run."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import compile_kernels
import pytest
import torch
from compile_kernels import CAPABILITIES, Usage
from kernel_workloads import NEED_TENSOR_CORES, WORKLOADS, launches_of
from support import needs_triton

import halfstep
from halfstep.runtime.cuda import kernels

CUDA = torch.device("cuda", 0)


def shared_bytes_allowed(capability):
    """Give a program's most shared memory on Turing, or on the smallest GPUs from Ampere on."""
    return (64 if capability < 80 else 99) * 1024


def compiled_usages(workload, capabilities):
    """Compile a workload's kernels in a child process."""
    command = [sys.executable, compile_kernels.__file__, workload, "--json", "--capabilities"]
    command += [str(capability) for capability in capabilities]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return [Usage(*json.loads(line)) for line in child.stdout.splitlines()]


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS)
def test_kernels_compile_for_every_gpu_without_spills(workload):
    oldest = 80 if workload in NEED_TENSOR_CORES else 0
    capabilities = [capability for capability in CAPABILITIES if capability >= oldest]
    usages = compiled_usages(workload, capabilities)
    assert {usage.capability for usage in usages} == set(capabilities)
    assert [usage for usage in usages if usage.spilled_bytes] == []
    for usage in usages:
        assert usage.shared_bytes <= shared_bytes_allowed(usage.capability), usage


@pytest.mark.slow
@needs_triton
def test_the_ctc_kernels_compile_for_an_h100():
    usages = compiled_usages("ctc", [90])
    assert usages
    assert all(usage.registers and not usage.spilled_bytes for usage in usages)


@needs_triton
def test_every_module_that_launches_kernels_has_a_workload():
    launched = {launch.kernel.fn.__name__ for name in WORKLOADS for launch in launches_of(name)}
    sources = {path: path.read_text() for path in Path(halfstep.__file__).parent.rglob("*.py")}
    without_workload = [
        path.name
        for path, source in sources.items()
        if "@triton.jit" in source
        and "kernels.launch(" in source
        and not any(f"def {name}(" in source for name in launched)
    ]
    assert without_workload == [], "add them to tests/gpu/kernel_workloads.py"


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert kernels.unavailable_reason(CUDA) == "Triton is not installed"


@needs_triton
def test_a_gpu_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1))
    assert "older" in kernels.unavailable_reason(CUDA)


@needs_triton
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("Failed to find C compiler. Please specify via CC"), "install gcc"),
        (subprocess.CalledProcessError(1, ["gcc", "main.c"]), "Python's headers"),
        (AssertionError("libcuda.so cannot found!\nPossible files"), 'libcuda.so cannot found!"'),
    ],
)
def test_a_driver_that_cannot_start_is_explained_in_one_line(monkeypatch, error, expected):
    def start():
        raise error

    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=start))
    monkeypatch.setattr("triton.runtime.driver", driver)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    reason = kernels.unavailable_reason(CUDA)
    assert expected in reason
    assert "\n" not in reason
