"""Batches that could not be trained on: keeping them, and seeing them fail again."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from halfstep.checkpoint import bundle, codec, weights
from halfstep.checkpoint.bundle import Bundle
from halfstep.engine.loss import LossFunction
from halfstep.engine.step.micro_batches import MicroBatch, SplitRule, find_guilty, list_names
from halfstep.engine.step.runner import PassConfig, Runner
from halfstep.precision.formats import describe_pin
from halfstep.precision.tracing import FaultTracer
from halfstep.runtime.errors import UsageError

MAX_KEPT = 5


def keep(path: Path, model: nn.Module, pieces: Sequence[MicroBatch], seed: int) -> bool:
    """Save the pieces with the weights and the seed that they failed on, if there is room."""
    if len([other for other in path.parent.glob("step-*") if other != path]) >= MAX_KEPT:
        return False
    tensors: codec.Tensors = {}
    state = {
        "seed": seed,
        "keys": [piece.key for piece in pieces],
        "batches": [codec.encode(piece.batch, tensors, "batch", lossy=True) for piece in pieces],
    }
    try:
        bundle.write(path, Bundle(state, {"model": weights.of(model), "batch": tensors}))
    except OSError:
        return False
    return True


def replay(
    failure: str | os.PathLike[str],
    model: nn.Module,
    loss_fn: LossFunction,
    split: SplitRule = "rows",
) -> str | None:
    """Run a saved bad batch again, in fp32, and say where it fails. ``None`` if it does not.

    The model is given the weights that it had then. An exception in ``loss_fn`` is raised as it is.

    Args:
        failure: A folder in a run's ``failures``.
        split: As for ``Stepper``.
    """
    try:
        found = bundle.read(Path(failure))
        batches = codec.decode(found.state["batches"], found.tensors["batch"])
    except (bundle.Damaged, KeyError) as damage:
        raise UsageError(
            f"{failure} is not a saved batch ({damage}). Give a folder in the run's 'failures'."
        ) from None
    if problem := weights.mismatch(model, found.tensors["model"]):
        raise UsageError(f"{failure} was saved with another model: {problem}.")
    model.load_state_dict(found.tensors["model"], strict=False)
    pieces = [
        MicroBatch(b, tuple(key)) for b, key in zip(batches, found.state["keys"], strict=True)
    ]

    runner = Runner(model, torch.optim.SGD(model.parameters()), loss_fn, split)
    with runner.transaction(found.state["seed"]):

        def passes(piece: MicroBatch) -> bool:
            return runner.attempt([piece], PassConfig()).ok

        tracer = FaultTracer()
        attempt = runner.attempt(pieces, PassConfig(), tracer=tracer)
        if attempt.error:
            raise attempt.error
        if attempt.ok:
            return None
        failing = [piece for piece in pieces if not passes(piece)] or pieces
        guilty = [bad for p in failing for bad in find_guilty(p, runner.split_rule, passes)[1]]
    where = "it was so already in the input"
    if site := max(tracer.suspects, key=tracer.suspects.__getitem__, default=None):
        when = "backward" if site.backward else "forward"
        where = f"it starts at {site.operation} in {describe_pin(site.module)}, in the {when} pass"
    what = "gradient" if attempt.forward_ok else "loss"
    return f"The {what} is not finite in fp32, because of {list_names(guilty)}; {where}."
