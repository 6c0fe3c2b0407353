"""Small models, corpora and comparisons that many tests share."""

import copy
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from halfstep import Examples, Loss, Recipe, Stepper
from halfstep.checkpoint.codec import encode
from halfstep.engine.autotune import timing
from halfstep.engine.step.runner import Runner
from halfstep.precision.formats import Numerics

CPU = torch.device("cpu")
ROOT = Path(__file__).parent.parent


def _can_run_kernels():
    if not importlib.util.find_spec("triton"):
        return False
    import triton

    # PyTorch 2.6's Triton compiles the kernels, but its interpreter fails on their loops and masks.
    return "TRITON_INTERPRET" not in os.environ or not triton.__version__.startswith("3.2.")


def _mend_tritons_interpreter():
    """Give comparisons the type bool. Triton 3.9 takes their operands', and refuses such a mask."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    binary_op = InterpreterBuilder.binary_op

    def typed_binary_op(builder, left, right, operator):
        result = binary_op(builder, left, right, operator)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    InterpreterBuilder.binary_op = typed_binary_op


if _can_run_kernels():
    _mend_tritons_interpreter()

needs_triton = pytest.mark.skipif(
    not _can_run_kernels(), reason="needs Triton, and for its interpreter a newer one than 3.2"
)


# A small regression problem


def mlp(*middle):
    """Make a model from 8 inputs to 1 output. The given modules, of width 16, are numbers 1 on."""
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 1))


def regression(rows=8):
    """Make a random batch for ``mlp``, whose examples are named utt0, utt1 and so on."""
    x = torch.randn(rows, 8)
    return {"x": x, "y": x.sum(1, keepdim=True), "ids": [f"utt{row}" for row in range(rows)]}


def poisoned(batch, *rows):
    """Copy a batch, with NaN inputs in these rows."""
    batch = copy.deepcopy(batch)
    batch["x"][list(rows)] = torch.nan
    return batch


def mean_loss(model, batch):
    """Return the squared error as a mean, so that a batch with a bad row is skipped."""
    return nn.functional.mse_loss(model(batch["x"]), batch["y"])


def sum_loss(model, batch):
    """Return the squared error as a ``Loss``, so that the batch can be split."""
    total = nn.functional.mse_loss(model(batch["x"]), batch["y"], reduction="sum")
    return Loss(total, len(batch["x"]))


def sgd(model, loss_fn, precision="fp32", lr=0.01, **options):
    """Make a ``Stepper`` with plain SGD."""
    return Stepper(model, torch.optim.SGD(model.parameters(), lr), loss_fn, precision, **options)


def one_example_recipe(**fields):
    """Make the smallest recipe that ``fit`` can train, with these other fields."""
    model = nn.Linear(1, 1)
    return Recipe(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01),
        loss=lambda model, x: model(x).square().mean(),
        data=Examples([torch.ones(1)], [1.0]),
        **fields,
    )


def fake_pass_times(monkeypatch, seconds_of):
    """Make the autotuner see each pass take ``seconds_of(pass_config)``. The passes still run."""
    clock = SimpleNamespace(now=0.0)
    real_attempt = Runner.attempt

    def timed_attempt(runner, micro_batches, config, **options):
        clock.now += seconds_of(config)
        return real_attempt(runner, micro_batches, config, **options)

    monkeypatch.setattr(Runner, "attempt", timed_attempt)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))


# Comparing steps and models


def event_kinds(report):
    """List the kinds of a step's events."""
    return [event.kind for event in report.events]


def flat_parameters(model):
    """Copy all parameters into one vector."""
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def distance(actual, expected):
    """Return the relative error in the L2 norm."""
    return ((actual - expected).norm() / expected.norm()).item()


def snapshot(*stateful):
    """Return a value that compares equal only for bit-identical state dicts."""
    tensors = {}
    tree = encode([thing.state_dict() for thing in stateful], tensors, "")
    return tree, {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def plain_autocast_gradient(model, loss_fn, batch, precision):
    """Return the gradient that plain autocast would give on a GPU, as one vector."""
    model = copy.deepcopy(model)
    numerics = Numerics(precision)
    with numerics.kernels(model, CPU):
        with numerics.forward(CPU):
            loss = loss_fn(model, batch)
        total = loss.total if isinstance(loss, Loss) else loss
        total.backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])


def update_error(model, loss_fn, batch, precision, **options):
    """Step in a precision. Return the stepper, its report, and its update's error against fp32."""
    in_fp32 = copy.deepcopy(model)
    before = flat_parameters(model)
    assert sgd(in_fp32, loss_fn, lr=1.0).step(batch).applied
    stepper = sgd(model, loss_fn, precision, lr=1.0, **options)
    report = stepper.step(batch)
    return (
        stepper,
        report,
        distance(flat_parameters(model) - before, flat_parameters(in_fp32) - before),
    )


# Reading run folders


def read_jsonl(path):
    """Read a JSON Lines file, which is empty if it does not exist."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed_metrics(run):
    """Read a run's metrics, without those that depend on a clock."""

    def is_timing(key):
        return key.endswith("_seconds") and key != "audio_seconds"

    return [
        {key: value for key, value in line.items() if not is_timing(key)}
        for line in read_jsonl(run / "metrics.jsonl")
    ]


def last_weights(run):
    """Load the model's tensors from a run's newest checkpoint."""
    return load_file(max((run / "checkpoints").glob("step-*")) / "model.safetensors")


def assert_same_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


# Child processes


def start(*arguments, env=None):
    """Start Python with these arguments. ``finish`` collects its output."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
    )


def torchrun(count, *arguments, restarts=0):
    """Start a script on ``count`` local processes."""
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--max-restarts={restarts}"]
    return start("-m", "torch.distributed.run", *flags, f"--nproc-per-node={count}", *arguments)


def finish(process, status=0):
    """Wait for a process, check its status unless that is ``None``, and return all it printed."""
    try:
        out, messages = process.communicate(timeout=240)
    finally:
        process.kill()
    assert status is None or process.returncode == status, messages
    return out + messages


def wait_for_step(process, run, step):
    """Return as soon as the process has logged this step."""
    log = run / "metrics.jsonl"
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline and process.poll() is None:
        if log.exists() and f'{{"step": {step},'.encode() in log.read_bytes():
            return
        time.sleep(0.005)
    process.kill()
    _, messages = process.communicate()
    raise AssertionError(f"no step {step}: {messages}")
