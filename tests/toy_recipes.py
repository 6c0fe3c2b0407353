"""Recipes as users write them, small enough for many runs in a second."""

import io
import os
import signal
from dataclasses import dataclass

import soundfile
import torch
from torch import nn

from halfstep import Examples, Loss, Recipe, RecipeSpec, RunOptions, flag

ROWS = torch.randn(48, 16, generator=torch.Generator().manual_seed(0))

hooks = {}
"""Tests put functions here: ``prepare(model, step, total)``, ``loss(value)``, and
``evaluate()``, whose result is added to the score."""


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32))
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(32, 1)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + self.dropout(block(x).tanh())
        return self.head(x)[:, 0]


def loss(model, x):
    total = (model(x) - x.sum(1)).square().sum()
    return Loss(hooks.get("loss", lambda value: value)(total), len(x))


def evaluate(model):
    penalty = hooks.get("evaluate", lambda: 0)() or 0
    x = ROWS.to(next(model.buffers()).device)
    return {"loss": (model(x) - x.sum(1)).square().mean().item() + penalty}


def prepare(model, step, total):
    model.train()
    hooks.get("prepare", lambda *_: None)(model, step, total)
    if os.environ.get("KILL_AT") == str(step):
        os.kill(os.getpid(), signal.SIGKILL)


def build(options, **fields):
    model = Network().to(options.device)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    defaults = {
        "model": model,
        "optimizer": torch.optim.AdamW(groups, options.lr or 0.01, weight_decay=0.02, fused=True),
        "loss": loss,
        "data": Examples(ROWS, [1.0] * len(ROWS)),
        "evaluate": evaluate,
        "prepare": prepare,
        "batch_seconds": 8,
    }
    return Recipe(**defaults | fields)


def with_samples(options):
    sound = io.BytesIO()
    soundfile.write(sound, [0.0, 0.5] * 400, 8000, format="WAV")
    return build(options, illustrate=lambda model: {"hum.wav": sound.getvalue(), "a.txt": b"a"})


def with_own_schedule(options):
    return build(options, schedule=lambda step, total: 0.5)


def gan(options):
    model = nn.ModuleDict({"g": nn.Linear(16, 16), "d": nn.Linear(16, 1)})
    return Recipe(
        model=model,
        optimizer={
            "d": torch.optim.AdamW(model.d.parameters(), 0.02, weight_decay=0.1),
            "g": torch.optim.AdamW(model.g.parameters(), 0.01, weight_decay=0.01),
        },
        loss={
            "d": lambda m, x: (m.d(x) - 1).square().mean() + m.d(m.g(x).detach()).square().mean(),
            "g": lambda m, x: (m.d(m.g(x)) - 1).square().mean(),
        },
        data=Examples(ROWS, [1.0] * len(ROWS)),
        batch_seconds=8,
    )


@dataclass(frozen=True, kw_only=True)
class Mixin:
    warmup: str = "slow"


@dataclass(frozen=True, kw_only=True, slots=True)
class OwnOptions(RunOptions, Mixin):
    """Written before halfstep had settings of these names."""

    weight_decay: float = flag(0.5, help="Its own.", on_resume="remembered")
    dropout: float = 7.0
    ema: bool = False
    noise: float = 0.25
    time_limit: int = 3

    @property
    def schedule(self):
        return "a property"

    def optimizer(self):
        return "a method"


def build_own(options):
    own = (options.warmup, options.dropout, options.ema, options.noise, options.weight_decay)
    print(*own, options.schedule, options.optimizer())
    return build(options)


OWN = RecipeSpec(options=OwnOptions, build=build_own)
