"""The GPU suite's own logic, run on a CPU so that it does not rot between GPUs."""

import os
import re
import sys

import gpu_check
import pytest
from gpu_rig import Rig
from support import finish, start

TIMED = "speed|percent|timed|^half"
NEEDS_A_GPU = "gpus|^race|^compile|generation|rejected|waits_once"


@pytest.mark.slow
@pytest.mark.parametrize("name", gpu_check.CHECKS)
def test_each_check_runs_on_a_cpu(tmp_path, name):
    result, finding = gpu_check.outcome(name, Rig("cpu", tmp_path))
    allowed = ["pass", "FAIL"] if re.search(TIMED, name) else ["pass"]
    assert finding and result in (["skipped"] if re.search(NEEDS_A_GPU, name) else allowed)


@pytest.mark.slow
@pytest.mark.parametrize("minutes, result", [(4, "pass"), (1e-4, "UNFINISHED")])
def test_the_table_is_printed_even_if_time_runs_out(minutes, result):
    flags = ["--device=cpu", f"--minutes={minutes}", "--only", "ctc_graphs", "augmentation"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    said = finish(start(gpu_check.__file__, *flags, env=environment), int(result != "pass"))
    assert len(re.findall(rf"^\| paths \|.*\| {result} +\|", said, re.MULTILINE)) == 2
