"""Small cards, crashes and the user's TF32 flags, on a real GPU.

A memory limit and a crash last as long as their process, so those tests run this file as a script.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import mlp, read_jsonl, regression, sgd, sum_loss
from torch import nn

from halfstep import Stepper, UsageError
from halfstep.engine.autotune import precision_trial
from halfstep.precision.formats import Numerics
from halfstep.runtime import tf32
from halfstep.runtime.fast_paths import FastPath

RISKY = FastPath("the risky way")
WIDTH = 2048
LAYERS = 24
WEIGHT_BYTES = LAYERS * WIDTH * WIDTH * 4


def run_as_a_process(function, *arguments):
    """Call a function of this file in a new process, and return how that went."""
    command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


class Residual(nn.Linear):
    def forward(self, x):
        return x + 0.1 * super().forward(x)


def train_on_a_small_card(folder, weight_sizes):
    """Take three steps, with a recheck, in this many times the weights' size. Adam needs 4."""
    precision_trial.RECHECK_EVERY_STEPS = 2
    model = nn.Sequential(*(Residual(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    limit = int(float(weight_sizes) * WEIGHT_BYTES)

    def loss_fn(model, x):
        return model(x).square().mean()

    with Stepper(model, optimizer, loss_fn, run_dir=folder, memory_limit=limit) as stepper:
        for _ in range(3):
            assert stepper.step(torch.randn(64, WIDTH)).applied


def test_autotuning_fits_wherever_training_does(cuda_rig):
    result = run_as_a_process(train_on_a_small_card, cuda_rig.folder, 4.7)
    assert result.returncode == 0, result.stderr
    [trial] = read_jsonl(cuda_rig.folder / "events.jsonl")
    assert "tf32" in trial["gradient_errors"] or "fp16" in trial["gradient_errors"]
    assert "not_finite" not in trial["rejected"].values()


def test_optimizer_state_that_does_not_fit_gets_one_message(cuda_rig):
    result = run_as_a_process(train_on_a_small_card, cuda_rig.folder, 3)
    assert result.returncode == 2, result.stderr
    [message] = result.stderr.splitlines()
    assert "the optimizer's state need 1.61 GB" in message


def train_until_the_fast_path_crashes(folder, crash_step):
    """Take three steps. From ``crash_step`` on, the fast path reads outside of a tensor."""

    def loss_fn(model, batch):
        if not RISKY.is_on:
            torch.cuda._sleep(10**7)
        elif stepper.steps >= int(crash_step):
            outside = torch.full((1,), 10**6, device="cuda")
            batch["x"].index_select(0, outside)
        return sum_loss(model, batch)

    with sgd(mlp().cuda(), loss_fn, run_dir=folder) as stepper:
        while stepper.steps < 3:
            stepper.step(regression())
            stepper.save()


@pytest.mark.parametrize("crash_step", [0, 2], ids=["in the trial", "in training"])
def test_a_path_that_crashes_the_gpu_is_off_after_the_restart(cuda_rig, crash_step):
    crashed = run_as_a_process(train_until_the_fast_path_crashes, cuda_rig.folder, crash_step)
    assert crashed.returncode in (1, -signal.SIGABRT), crashed.stderr
    restarted = run_as_a_process(train_until_the_fast_path_crashes, cuda_rig.folder, crash_step)
    assert restarted.returncode == 0, restarted.stderr
    event = read_jsonl(cuda_rig.folder / "events.jsonl")[-1]
    assert event["crashed"]
    assert event["path"] == RISKY.name


def test_fp32_is_exact_whatever_flags_the_user_has_set(cuda_rig):
    device = cuda_rig.device
    layers = [nn.Linear(256, 256), nn.Conv1d(256, 256, 3), nn.GRU(256, 256)]
    model = nn.ModuleList(layers).to(device)
    x = torch.randn(16, 256, 256, device=device)

    def outputs(x):
        linear, convolution, recurrent = model.to(x.dtype)
        return [linear(x), convolution(x), recurrent(x)[0]]

    def errors(precision):
        with torch.no_grad(), Numerics(precision).kernels(model, device):
            pairs = zip(outputs(x), outputs(x.double()), strict=True)
        return [float((actual - exact).norm() / exact.norm()) for actual, exact in pairs]

    with tf32.cuda_tf32(False), pytest.MonkeyPatch.context() as patch:  # which put the flags back
        torch.set_float32_matmul_precision("medium")
        if hasattr(torch.backends, "fp32_precision"):
            patch.setattr(torch.backends, "fp32_precision", "tf32")
            torch.backends.cudnn.allow_tf32 = False  # which makes it inherit the global flag
        assert max(errors("fp32")) < 2e-5
        if "tf32" in precision_trial.candidates(device):
            assert min(errors("tf32")) > 5e-5


if __name__ == "__main__":
    name, run_folder, number = sys.argv[1:]
    try:
        globals()[name](Path(run_folder), number)
    except UsageError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
