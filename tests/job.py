"""A user's own loop, for tests that need real processes: ``python job.py RUN '{"steps": 9}'``.

It has dropout, layerdrop, augmentation, warm-up, and in fp16 a loss scale and a pin.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from halfstep import Examples, Loss, Stepper

SLEEP_SECONDS = {"nap": 2, "hang": 60}


class Loud(nn.Module):
    """The identity, but for an overflow in fp16."""

    def forward(self, x):
        return x * 1e6 * 1e-6


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.loud = Loud()
        self.last = nn.Linear(width, 1)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2)
            )
            for _ in range(3)
        )

    def forward(self, x):
        x = self.loud(self.first(x.flatten(0, 1)))
        for layer in self.layers:
            if np.random.rand() < 0.5:  # layerdrop
                x = x + layer(x)
        return self.last(x)


class Data:
    """Fixed examples of 1 to 3 seconds, with random noise. ``read`` lists those that were read."""

    def __init__(self, count):
        self.seconds = [1 + index % 5 / 2 for index in range(count)]
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        x = torch.randn(6, 4, generator=torch.Generator().manual_seed(index))
        noise = 0.1 * torch.randn(6, 4) * np.random.rand()
        return {"x": x + noise, "ids": f"utt{index}"}


class FaultyLoss:
    """A squared error that can be made to fail: by "nan", "memory" or "overflow"."""

    def __init__(self):
        self.fault = None
        self.victim = None  # the id of the example that "nan" strikes

    def __call__(self, model, batch):
        if self.fault == "nan":
            is_victim = [name == self.victim for name in batch["ids"]]
            batch["x"][is_victim] = torch.nan
        out = model(batch["x"])
        if self.fault == "memory" and len(batch["x"]) > 1:
            out.register_hook(run_out_of_memory)
        error = out.float() - batch["x"].sum(2).view(-1, 1)
        gain = 1000 if self.fault == "overflow" else 1
        return Loss(error.square().sum() * gain, len(error))


def run_out_of_memory(_gradient):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def train(run, *, steps=12, count=28, width=16, lr=0.01, faults=None, loop=None, **options):
    """Train in the folder ``run``, and return the stepper and the data.

    ``faults`` maps ``"rank/step"`` to what befalls that rank at that step: a fault of the loss, a
    sleep, or a signal. ``loop`` goes to ``Stepper.batches``, and ``options`` to ``Stepper``.
    Each rank writes the ids that it saw to ``seen-RANK.txt``, and a checksum to ``sum-RANK.txt``.
    """
    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(rank)  # the ranks' weights differ until Stepper shares rank 0's
    model = Model(width)
    data = Data(count)
    loss_fn = FaultyLoss()
    optimizer = torch.optim.AdamW(model.parameters(), lr, eps=1e-3, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 5, 1))
    options = {"precision": "fp32", "scheduler": scheduler, "clip_norm": 1.0} | options
    loop = {"batch_seconds": 8, "save_every_steps": 3, "steps": steps} | (loop or {})

    with Stepper(model, optimizer, loss_fn, run_dir=run, **options) as stepper:
        for micro_batches in stepper.batches(Examples(data, data.seconds), **loop):
            step = stepper.steps + 1
            ids = [name for batch in micro_batches for name in batch["ids"]]
            with Path(run, f"seen-{rank}.txt").open("a") as seen:
                print(step, *ids, file=seen)

            fault = (faults or {}).get(f"{rank}/{step}", "")
            loss_fn.fault = fault
            loss_fn.victim = ids[0] if ids else None
            if fault.startswith("SIG"):
                signal_once(run, fault)
            time.sleep(SLEEP_SECONDS.get(fault, 0))
            stepper.step(*micro_batches)
        sums = [tensor.sum() for tensor in model.state_dict().values()]
        Path(run, f"sum-{rank}.txt").write_text(str(sums))
    return stepper, data


def signal_once(run, name):
    """Send this process a signal, but not again after a restart."""
    marker = Path(run, "signalled")
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), getattr(signal, name))


if __name__ == "__main__":
    for folder, settings in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        train(folder, **json.loads(settings))
