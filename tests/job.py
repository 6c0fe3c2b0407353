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


class Loud(nn.Module):
    def forward(self, x):
        return x * 1e6 * 1e-6


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.loud, self.last = nn.Linear(4, width), Loud(), nn.Linear(width, 1)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2)
            )
            for _ in range(3)
        )

    def forward(self, x):
        x = self.loud(self.first(x.flatten(0, 1)))
        for layer in self.layers:
            x = x + layer(x) if np.random.rand() < 0.5 else x
        return self.last(x)


class Data:
    def __init__(self, count):
        self.seconds, self.read = [1 + index % 5 / 2 for index in range(count)], []

    def __getitem__(self, index):
        self.read.append(index)
        x = torch.randn(6, 4, generator=torch.Generator().manual_seed(index))
        return {"x": x + 0.1 * torch.randn(6, 4) * np.random.rand(), "ids": f"utt{index}"}


def train(run, *, steps=12, count=28, width=16, lr=0.01, faults=None, loop=None, **options):
    """``faults`` maps ``"rank/step"`` to what befalls that rank at that step."""
    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(rank)  # the ranks' weights differ until Stepper shares rank 0's
    model, data, fault = Model(width), Data(count), None

    def loss_fn(model, batch):
        if fault == "nan":
            batch["x"][[name == victim for name in batch["ids"]]] = torch.nan
        out = model(batch["x"])
        if fault == "memory" and len(batch["x"]) > 1:
            out.register_hook(run_out_of_memory)
        error = out.float() - batch["x"].sum(2).view(-1, 1)
        return Loss(error.square().sum() * (1000 if fault == "overflow" else 1), len(error))

    optimizer = torch.optim.AdamW(model.parameters(), lr, eps=1e-3, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 5, 1))
    options = {"precision": "fp32", "scheduler": scheduler, "clip_norm": 1.0} | options
    loop = {"batch_seconds": 8, "save_every_steps": 3, "steps": steps} | (loop or {})
    with Stepper(model, optimizer, loss_fn, run_dir=run, **options) as stepper:
        for micro_batches in stepper.batches(Examples(data, data.seconds), **loop):
            fault = (faults or {}).get(f"{rank}/{stepper.steps + 1}")
            ids = [name for batch in micro_batches for name in batch["ids"]]
            victim = ids[0] if ids else None
            with Path(run, f"seen-{rank}.txt").open("a") as seen:
                print(stepper.steps + 1, *ids, file=seen)
            if fault and fault.startswith("SIG") and not Path(run, "signalled").exists():
                Path(run, "signalled").touch()
                os.kill(os.getpid(), getattr(signal, fault))
            time.sleep({"nap": 2, "hang": 60}.get(fault, 0))
            stepper.step(*micro_batches)
        Path(run, f"sum-{rank}.txt").write_text(str([t.sum() for t in model.state_dict().values()]))
    return stepper, data


def run_out_of_memory(_gradient):
    raise torch.OutOfMemoryError("CUDA out of memory.")


if __name__ == "__main__":
    for folder, settings in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        train(folder, **json.loads(settings))
