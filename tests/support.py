"""Small models, corpora and comparisons that many tests share."""

import copy
import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import nn

from halfstep import Loss, Stepper
from halfstep.checkpoint.codec import encode
from halfstep.engine.autotune import precision_trial
from halfstep.engine.step.runner import Runner
from halfstep.precision.formats import Numerics

CPU = torch.device("cpu")
ROOT = Path(__file__).parent.parent


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 1))


def regression(rows=8):
    x = torch.randn(rows, 8)
    return {"x": x, "y": x.sum(1, keepdim=True), "ids": [f"utt{row}" for row in range(rows)]}


def poisoned(batch, *rows):
    batch = copy.deepcopy(batch)
    batch["x"][list(rows)] = torch.nan
    return batch


def mean_loss(model, batch):
    return nn.functional.mse_loss(model(batch["x"]), batch["y"])


def sum_loss(model, batch):
    total = nn.functional.mse_loss(model(batch["x"]), batch["y"], reduction="sum")
    return Loss(total, len(batch["x"]))


def sgd(model, loss_fn, precision="fp32", lr=0.01, **options):
    return Stepper(model, torch.optim.SGD(model.parameters(), lr), loss_fn, precision, **options)


def kinds(report):
    return [event.kind for event in report.events]


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def distance(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


def snapshot(*stateful):
    """A value that compares equal only for bit-identical state."""
    tensors = {}
    tree = encode([thing.state_dict() for thing in stateful], tensors, "")
    return tree, {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def unhealed_gradient(model, loss_fn, batch, precision):
    """What plain autocast would give on a GPU, as one vector."""
    model, numerics = copy.deepcopy(model), Numerics(precision)
    with numerics.kernels(model, CPU):
        with numerics.forward(CPU):
            loss = loss_fn(model, batch)
        (loss.total if isinstance(loss, Loss) else loss).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def update_error(model, loss_fn, batch, precision, **options):
    """Step in a precision; give the stepper, its report, and its update's distance from fp32's."""
    twin, before = copy.deepcopy(model), flat(model)
    assert sgd(twin, loss_fn, lr=1.0).step(batch).applied
    stepper = sgd(model, loss_fn, precision, lr=1.0, **options)
    report = stepper.step(batch)
    return stepper, report, distance(flat(model) - before, flat(twin) - before)


def fake_pass_times(monkeypatch, seconds_of):
    """Make the autotuner see each pass take ``seconds_of(pass_config)``. The passes still run."""
    clock = SimpleNamespace(now=0.0)
    real_attempt = Runner.attempt

    def timed_attempt(runner, micro_batches, config, **options):
        clock.now += seconds_of(config)
        return real_attempt(runner, micro_batches, config, **options)

    monkeypatch.setattr(Runner, "attempt", timed_attempt)
    monkeypatch.setattr(precision_trial, "time", SimpleNamespace(perf_counter=lambda: clock.now))


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def untimed_metrics(run):
    timing = lambda key: key.endswith("_seconds") and key != "audio_seconds"  # noqa: E731
    return [{k: v for k, v in m.items() if not timing(k)} for m in lines(run / "metrics.jsonl")]


def last_weights(run):
    return load_file(max((run / "checkpoints").glob("step-*")) / "model.safetensors")


def assert_same_weights(found, wanted, tolerance=0.0):
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)


def start(*arguments, env=None):
    """A Python child process. Its messages are in ``process.stderr`` once it has ended."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
    )


def torchrun(count, *arguments, restarts=0):
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--max-restarts={restarts}"]
    return start("-m", "torch.distributed.run", *flags, f"--nproc-per-node={count}", *arguments)


def finish(process, status=0):
    try:
        out, messages = process.communicate(timeout=240)
    finally:
        process.kill()
    assert status is None or process.returncode == status, messages
    return out + messages


def wait_for_step(process, run, step):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline and process.poll() is None:
        log = run / "metrics.jsonl"
        if log.exists() and f'{{"step": {step},'.encode() in log.read_bytes():
            return
        time.sleep(0.005)
    process.kill()
    raise AssertionError(f"no step {step}: {process.communicate()[1]}")
