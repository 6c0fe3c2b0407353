"""Fixtures of the tests that ``make gpu-check`` runs.

A test that takes ``rig`` exists twice: on CUDA with the marker ``gpu``, and at a tiny size on a CPU
with the marker ``slow``, so that it does not rot between GPUs. No test here asserts a time: the
timed checks are in benchmarks/gpu_speed.py.
"""

import pytest
import torch
from gpu_rig import Rig


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cpu", marks=pytest.mark.slow),
    ]
)
def rig(request, tmp_path):
    """The device to test on, with workloads sized for it."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU, which only `make gpu-check` and `pytest -m gpu` can see")
    return Rig(request.param, tmp_path)


@pytest.fixture
def cuda_rig(rig):
    """As ``rig``, for a test that means nothing on a CPU."""
    if not rig.is_gpu:
        pytest.skip("needs a GPU")
    return rig


@pytest.fixture
def record_finding(record_property):
    """A function that takes what the test measured, for the table. Call it before asserting."""
    return lambda text: record_property("finding", text)
