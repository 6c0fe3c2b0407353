"""Choosing and identifying devices on macOS and Windows."""

import subprocess

import pytest
import torch
from systems import pretend

from halfstep import UsageError
from halfstep.commands.shared import launch
from halfstep.engine.autotune.precision_trial import candidates
from halfstep.runtime.system import hardware, memory


@pytest.fixture
def mac(monkeypatch):
    """Makes this machine look like a Mac with Apple silicon."""
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    pretend(monkeypatch, "darwin", launch)


def test_apples_gpu_is_used_only_when_named_and_then_in_fp32(mac):
    assert hardware.pick_device(None).type == "cpu"
    assert hardware.pick_device("auto").type == "cpu"
    assert candidates(hardware.pick_device("mps")) == ["fp32"]
    with pytest.raises(UsageError, match="one device"):
        launch.process_count(2, "mps")


def test_a_missing_apple_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UsageError, match=r"Apple silicon.*--device cpu"):
        hardware.pick_device("mps")


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 17.2 GB, max allowed: 18.1 GB).",
        "Invalid buffer size: 58.07 GB",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 9000000000 bytes.",
        "bad allocation",
    ],
)
def test_out_of_memory_is_recognised_in_other_systems_words(message):
    assert memory.is_out_of_memory(RuntimeError(message))


def test_windows_trains_on_one_of_its_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    pretend(monkeypatch, "linux", launch)
    assert launch.process_count(None, None) == 2
    pretend(monkeypatch, "win32", launch)
    assert launch.process_count(None, None) == 1
    with pytest.raises(UsageError, match="Leave out --devices"):
        launch.process_count(2, None)


def test_the_processor_is_known_without_proc(monkeypatch, tmp_path):
    real = hardware.processor()
    monkeypatch.setattr(hardware, "_CPUINFO", tmp_path / "missing")
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "Apple M2\n")
    pretend(monkeypatch, "darwin", hardware)
    without_proc = hardware.processor.__wrapped__()  # past the cache
    assert without_proc.name == "Apple M2"
    assert without_proc.flags == real.flags & {"avx512_bf16", "amx_fp16"}
