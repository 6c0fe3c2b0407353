"""The scenarios of ``test_sharding.py``, which one process and three processes both run."""

import errno
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from support import event_kinds, poisoned, regression, sum_loss
from torch import nn

from halfstep import Loss, Stepper, UsageError
from halfstep.checkpoint import bundle
from halfstep.engine.sharding import saving
from halfstep.optim import muon
from halfstep.runtime import distributed, row_shards, trees

SHARDINGS = ("optimizer", "model")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 32)
        self.dropout = nn.Dropout(0.1)
        self.down = nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x).tanh()))


class Awkward(nn.Module):
    """Has all that FSDP2's own hooks would stumble over."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 16)
        self.blocks = nn.ModuleList(Block() for _ in range(5))
        self.blocks[3].up.weight = self.blocks[0].up.weight
        self.blocks[1].down.requires_grad_(False)
        self.lstm = nn.LSTM(16, 16)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.never_used = nn.Linear(3, 3)
        self.head = nn.Linear(16, 1)  # fewer rows than processes

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            if not self.training or torch.rand(()) > 0.4:
                x = block(x)
        x = x + F.linear(x, self.blocks[2].down.weight[:, :16]) + self.lstm(x[None])[0][0]
        return self.head(x * self.gain)


class Lion(torch.optim.Optimizer):
    """A user's optimizer that works element by element, with a count among its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def direction(self, momentum):
        return momentum.tanh()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                momentum = state.setdefault("momentum", torch.zeros_like(parameter))
                momentum.lerp_(parameter.grad, 0.5)
                parameter.sub_(self.direction(momentum), alpha=group["lr"] / state["count"])


class Normalised(Lion):
    """Needs whole parameters."""

    def direction(self, momentum):
        return momentum / (momentum.norm() + 1e-8)


class Global(Lion):
    """Needs all parameters."""

    def direction(self, momentum):
        gradients = [p.grad for p in self.param_groups[0]["params"] if p.grad is not None]
        return momentum / sum(gradient.norm() for gradient in gradients)


def adamw(model):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "lr": 0.003}]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-4)


OPTIMIZERS = {
    "adamw": adamw,
    "muon": lambda model: muon.for_model(model, 0.01, orthogonal=True, ends=["embed", "head"]),
    "own": lambda model: Lion(model.parameters()),
}


def make(shard, optimizer_of=adamw, loss_fn=sum_loss, precision="fp32", **options):
    torch.manual_seed(0)
    model = Awkward()
    optimizer = optimizer_of(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    stepper = Stepper(
        model, optimizer, loss_fn, precision, scheduler, 1.0, shard=shard, seed=0, **options
    )
    return model, optimizer, stepper


def own_batches(step, change=lambda batch: batch):
    """Steps have 4, 2 or 5 micro-batches of several sizes. ``change`` gets the second of them."""
    world = distributed.current()
    torch.manual_seed(step)
    batches = [regression(4 + number) for number in range((4, 2, 5)[step % 3])]
    batches[1] = change(batches[1])
    return batches[world.rank :: world.size]


def train(stepper, until):
    reports = [stepper.step(*own_batches(step)) for step in range(stepper.steps, until)]
    return [figure for report in reports for figure in (report.loss, report.grad_norm, report.lr)]


def weights_of(model):
    tensors = [row_shards.whole(p) if row_shards.is_sharded(p) else p for p in model.parameters()]
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).tolist()


def own_elements(tree):
    return sum(row_shards.local(tensor).numel() for tensor in trees.tensors(tree))


def healthy(shard, optimizer_name):
    model, optimizer, stepper = make(shard, OPTIMIZERS[optimizer_name])
    figures = train(stepper, until=4)
    return {
        "figures": figures,
        "weights": weights_of(model),
        "weight_elements": own_elements(list(model.parameters())),
        "state_elements": own_elements(list(optimizer.state.values())),
    }


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError("CUDA out of memory.")


def troubled_loss(model, batch):
    """It fails halfway through the backward pass on 11 rows, and overflows fp16 on 12."""

    def fail(_module, _inputs, output):
        return FailsInBackward.apply(output) if len(output) == 11 else output

    handle = model.embed.register_forward_hook(fail)
    try:
        total, count = sum_loss(model, batch)
    finally:
        handle.remove()
    return Loss(total * (1e4 if count == 12 else 1), count)


def faults(shard, folder):
    """Each fault befalls the second micro-batch, and so rank 1 alone."""
    changes = {
        "bad example": ("fp32", lambda batch: poisoned(batch, 3)),
        "out of memory": ("fp32", lambda _batch: regression(11)),
        "overflow": ("fp16", lambda _batch: regression(12)),
    }
    results = {}
    for name, (precision, change) in changes.items():
        options = {"run_dir": folder / f"{name} {shard}", "loss_scale": 64}
        _, _, stepper = make(shard, loss_fn=troubled_loss, precision=precision, **options)
        with stepper:
            report = stepper.step(*own_batches(0, change))
            results[name] = {
                "kinds": event_kinds(report),
                "details": report.events[0].details,
                "figures": [report.loss, report.grad_norm, *train(stepper, until=2)],
            }
    return results


def pins(shard):
    """A block's activations overflow fp16, which takes comparing gradients to fix."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), Block(), Block(), nn.Linear(16, 1))
    model[2].up.weight.data *= 1e6
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    stepper = Stepper(model, optimizer, sum_loss, "fp16", shard=shard, loss_scale=16)
    assert stepper.step(*own_batches(1)).applied
    return sorted(stepper.pinned)


def hooks(shard):
    """An average of the weights, a constraint, unfreezing, and a change to the gradients."""
    torch.manual_seed(0)
    model = Awkward()
    average = torch.optim.swa_utils.AveragedModel(model)

    def before_update():
        model.embed.weight.grad.mul_(10)

    def after_update():
        model.embed.weight.data.clamp_(-0.1, 0.1)
        model.blocks[1].down.requires_grad_(True)
        average.update_parameters(model)

    options = {"before_update": before_update, "after_update": after_update, "clip_norm": 1.0}
    stepper = Stepper(model, adamw(model), sum_loss, "fp32", shard=shard, seed=0, **options)
    train(stepper, until=3)
    output = None
    if distributed.current().is_main:  # alone, while the others go on
        with torch.no_grad():
            output = model.eval()(torch.ones(2, 8)).flatten().tolist()
    stepper.close()
    return {"weights": weights_of(model) + weights_of(average), "output": output}


def frozen_base(shard, base_dtype):
    """Train half of the blocks in bf16, with a penalty on a reference to a weight."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(12)]
    model = nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 1))
    for block in blocks[:6]:
        block.requires_grad_(False).to(base_dtype)
    weight = model[0].weight
    saved_sizes = []

    def loss_fn(model, batch):
        total, count = sum_loss(model, batch)
        return Loss(total + count * weight.square().sum(), count)

    def note_size(tensor):
        saved_sizes.append(tensor.numel())
        return tensor.detach()

    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    stepper = Stepper(model, optimizer, loss_fn, "bf16", shard=shard)
    stepper.step(*own_batches(2))
    with torch.autograd.graph.saved_tensors_hooks(note_size, lambda tensor: tensor):
        report = stepper.step(*own_batches(0))
    return {"figures": [report.loss, report.grad_norm], "saves_weights": 64 * 64 in saved_sizes}


def restarted_pass(shard):
    """Rank 1 alone starts its pass again, after the first gradients have been reduced."""
    _, _, stepper = make(shard)
    runner = stepper._run.runner
    queue = runner._queue

    def queue_twice(*arguments):
        del runner._queue
        queue(*arguments)
        return queue(*arguments)

    if distributed.current().rank == 1:
        runner._queue = queue_twice
    return train(stepper, until=4)


def two_optimizers(shard):
    torch.manual_seed(0)
    model = nn.ModuleDict({"d": Awkward(), "g": Awkward()})
    optimizers = {name: adamw(part) for name, part in model.items()}
    losses = {name: lambda model, batch, name=name: sum_loss(model[name], batch) for name in model}
    train(Stepper(model, optimizers, losses, "fp32", shard=shard, seed=0), until=2)
    return weights_of(model)


def relay(folder):
    """One run goes through every sharding in turn, two steps in each."""
    figures = []
    for leg, shard in enumerate(["model", "optimizer", "none", "optimizer", "model"]):
        _, _, stepper = make(shard, run_dir=folder / "relay")
        with stepper:
            figures += train(stepper, until=2 * leg + 2)
            stepper.save()
    return figures


def full_disk(folder):
    """Rank 2 cannot write its part of step 1."""
    _, _, stepper = make("model", run_dir=folder / "full disk")
    write = bundle.write_tensor_files

    def write_or_fail(*arguments):
        if distributed.current().rank == 2 and "00000001" in arguments[0].name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*arguments)

    with stepper, mock.patch.object(bundle, "write_tensor_files", write_or_fail):
        for step in (1, 2):
            train(stepper, until=step)
            stepper.save(wait=False)


def refusals(folder):
    def clamping_loss(model, batch):
        model.embed.weight.data.zero_()
        return sum_loss(model, batch)

    def own_folders():
        with mock.patch.object(saving, "_FOLDER_CHECK_SECONDS", 0):
            make("optimizer", run_dir=folder / f"host {distributed.current().rank}")

    attempts = {
        "whole parameters": lambda: make("model", lambda model: Normalised(model.parameters())),
        "per parameter": lambda: make("optimizer", lambda model: Normalised(model.parameters())),
        "all parameters": lambda: make("optimizer", lambda model: Global(model.parameters())),
        "two optimizers": lambda: two_optimizers("model"),
        "changed in the pass": lambda: make("model", loss_fn=clamping_loss)[2].step(regression()),
        "own folders": own_folders,
    }
    messages = {}
    for name, attempt in attempts.items():
        try:
            attempt()
            messages[name] = "accepted"
        except UsageError as error:
            messages[name] = str(error)
    return messages


def defaults():
    """Train 4.2 MB of weights with AdamW under memory limits, and say what was sharded."""
    chosen = {}
    for limit in ("30MB", "15MB", "9MB"):
        blocks = [nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(16)]
        model = nn.Sequential(nn.Linear(8, 256), *blocks, nn.Linear(256, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        stepper = Stepper(model, optimizer, sum_loss, "bf16", memory_limit=limit)
        reports = [stepper.step(regression()) for _ in range(2)]
        assert all(report.applied and not report.events for report in reports), reports
        chosen[limit] = stepper._run.runner.trainable.sharding.name
    return chosen


def run_all(folder, shardings):
    results = {}
    for shard in shardings:
        results[shard] = {name: healthy(shard, name) for name in OPTIMIZERS}
        results[shard] |= faults(shard, folder)
        results[shard] |= {"pins": pins(shard), "hooks": hooks(shard)}
        results[shard]["restarted"] = restarted_pass(shard)
        for dtype in (torch.float32, torch.bfloat16):
            results[shard][str(dtype)] = frozen_base(shard, dtype)
    results["two optimizers"] = two_optimizers(shardings[0])
    return results


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = run_all(folder, SHARDINGS)
    results |= {"relay": relay(folder), "defaults": defaults()}
    full_disk(folder)
    results["refusals"] = refusals(folder)
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
