"""The GPU suite's own logic, run on a CPU so that it does not rot between GPUs."""

import re

import gpu_check
import pytest

TIMED = ("speed", "percent", "timed")
GPU = "gpus|beats|no_slower"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n in vars(gpu_check.Checks) if n.startswith("check_") and not re.search(GPU, n)]
)
def test_each_check_runs_on_a_cpu(tmp_path, name):
    passed, finding = getattr(gpu_check.Checks("cpu", tmp_path), name)()
    assert finding and (passed or any(word in name for word in TIMED))
