"""A small sequence model that opts in to CUDA graphs, and runs of it with chosen fast paths."""

import random

import torch
from torch import nn

from halfstep import Loss, Stepper
from halfstep.engine.step.half_weights import HALF_WEIGHTS
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES, FixedBatch, pad_to
from halfstep.runtime.cuda.graphs import GRAPHS

EAGER = [FIXED_SHAPES.name]
GRAPHED = [FIXED_SHAPES.name, GRAPHS.name]
ALL_PATHS = [*GRAPHED, HALF_WEIGHTS.name]
WIDTH = 16


class Tagger(nn.Module):
    """Has dropout, a running statistic, and a layer that layerdrop may skip."""

    def __init__(self, dropout=0.1, layerdrop=0.0):
        super().__init__()
        self.first = nn.Linear(8, WIDTH)
        self.middle = nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.optional = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 1)
        self.layerdrop = layerdrop
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x, keeps_layer):
        self.passes.add_(1)
        x = self.middle(self.dropout(self.first(x)))
        if isinstance(keeps_layer, torch.Tensor):
            x = torch.where(keeps_layer, x + self.optional(x), x)
        elif keeps_layer:
            x = x + self.optional(x)
        return self.head(self.norm(x)).squeeze(2)


def sequences(seed, rows=4, frames=11):
    """Draw a batch on the host."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, frames, 8, generator=generator)
    lengths = torch.randint(1, frames + 1, (rows,), generator=generator)
    is_real = torch.arange(frames) < lengths[:, None]
    return {"x": x, "y": x.sum(2), "is_real": is_real, "ids": [f"utt{row}" for row in range(rows)]}


def tagging_loss(model, batch):
    """Return the squared error over the real frames."""
    keeps_layer = batch.get("keeps_layer")
    if keeps_layer is None:
        keeps_layer = random.random() >= model.layerdrop
    errors = (model(batch["x"], keeps_layer).float() - batch["y"]).square()
    return Loss(errors.where(batch["is_real"], 0).sum(), batch["is_real"].sum())


def padded(model, batch):
    """Pad to 4 rows and a multiple of 8 frames, and draw the layerdrop."""
    frames = batch["x"].shape[1]
    frames += -frames % 8
    inputs = {name: pad_to(batch[name], 4, frames) for name in ("x", "y", "is_real")}
    keeps_layer = random.random() >= model.layerdrop
    inputs["keeps_layer"] = torch.tensor(keeps_layer)
    return FixedBatch(inputs, unused=[] if keeps_layer else [model.optional])


def make_stepper(paths, precision="fp32", model=None, loss_fn=tagging_loss, **options):
    """Make a stepper on the GPU that uses these paths without a trial."""
    torch.manual_seed(0)
    model = (model or Tagger)()
    if not next(model.parameters()).is_cuda:
        model.to("cuda")
    make_optimizer = options.pop("optimizer", None)
    if make_optimizer:
        optimizer = make_optimizer(model)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    options = {"fixed_shapes": padded, "seed": 0, "clip_norm": 1.0} | options
    stepper = Stepper(model, optimizer, loss_fn, precision, **options)
    if not stepper.steps:
        stepper._run.state.paths = sorted(paths)
    stepper._run.state.next_watch = 10**6  # no traced steps
    stepper._transaction.tuner.has_reported_costs = True
    return stepper


def state_of(stepper):
    """Copy the model's and the optimizer's tensors to the host."""
    trainable = stepper._run.runner.trainable
    tensors = list(trainable.model.state_dict().values())
    for parameter in trainable.parameters():
        tensors += trainable.optimizer.state.get(parameter, {}).values()
    return [tensor.detach().cpu().clone() for tensor in tensors]


def assert_same_state(first, second, tolerance=0.0):
    """Assert that two results of ``state_of`` agree, by default bit for bit."""
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)
