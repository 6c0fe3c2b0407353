"""Batches that could not be trained on: saving them, and seeing them fail again."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from halfstep.checkpoint import bundle, codec, frozen, weights
from halfstep.checkpoint.bundle import Bundle
from halfstep.engine.loss import LossFunction
from halfstep.engine.recovery.bisection import find_bad_examples
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.micro_batches import MicroBatch, SplitRule, list_names
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.precision.formats import describe_pin
from halfstep.precision.tracing import FaultTracer
from halfstep.runtime.errors import UsageError

MAX_KEPT = 5


class SavedBatch(NamedTuple):
    """A bad batch on the disk."""

    folder: Path
    command: str
    """The shell command or Python call that reproduces its failure."""


def save(
    path: Path, model: nn.Module, micro_batches: Sequence[MicroBatch], seed: int, loss: str = ""
) -> bool:
    """Save micro-batches with the weights, the seed and the name of the loss that they failed on.

    Returns false if ``MAX_KEPT`` are saved already, or if the disk refuses.
    """
    others = [other for other in path.parent.glob("step-*") if other != path]
    if len(others) >= MAX_KEPT:
        return False
    tensors: codec.Tensors = {}
    state = {
        "seed": seed,
        "loss": loss,
        "keys": [micro_batch.key for micro_batch in micro_batches],
        "batches": [
            codec.encode(micro_batch.inputs, tensors, "batch", lossy=True)
            for micro_batch in micro_batches
        ],
    }
    content = Bundle(state, {"model": weights.host_copies(model), "batch": tensors})
    run_dir = path.parent.parent
    try:
        if (run_dir / bundle.FROZEN).exists():  # only a checkpoint's writer makes it
            frozen.leave_out_base(run_dir, content, frozen.base_names(model))
        bundle.write(path, content)
    except OSError:
        return False
    return True


def replay(
    failure: str | os.PathLike[str],
    model: nn.Module,
    loss_fn: LossFunction | Mapping[str, LossFunction],
    split: SplitRule = "rows",
) -> str | None:
    """Run a saved bad batch again, in fp32, and say where it fails. ``None`` if it does not.

    The model is given the weights that it had then. An exception in ``loss_fn`` is raised as it is.

    Args:
        failure: A folder in a run's ``failures``.
        loss_fn: As for ``Stepper``. Of several, the one that failed is run.
        split: As for ``Stepper``.
    """
    micro_batches, seed, loss_name = _load(failure, model)
    if isinstance(loss_fn, Mapping):
        if loss_name not in loss_fn:
            which = f"the loss '{loss_name}'" if loss_name else "a run with one loss"
            raise UsageError(f"{failure} is from {which}, and these are {list(loss_fn)}.")
        loss_fn = loss_fn[loss_name]
    runner = Runner(model, torch.optim.SGD(model.parameters()), loss_fn, split)
    tracer = FaultTracer()
    with runner.transaction(seed):
        attempt = runner.attempt(micro_batches, PassConfig(), tracer=tracer)
        if attempt.error:
            raise attempt.error
        if attempt.ok:
            return None
        bad = _bad_examples(runner, micro_batches)
    what = "gradient" if attempt.forward_ok else "loss"
    return f"The {what} is not finite in fp32, because of {list_names(bad)}; {_origin(tracer)}."


def _load(failure: str | os.PathLike[str], model: nn.Module) -> tuple[list[MicroBatch], int, str]:
    """Load the saved weights into the model, and return the micro-batches, seed and loss's name."""
    try:
        saved = bundle.read(Path(failure))
        batches = codec.decode(saved.state["batches"], saved.tensors["batch"])
    except (bundle.DamagedError, KeyError) as damage:
        raise UsageError(
            f"{failure} is not a saved batch ({damage}). Give a folder in the run's 'failures'."
        ) from None
    mismatch = weights.mismatch(model, saved.tensors["model"])
    if mismatch:
        raise UsageError(f"{failure} was saved with another model: {mismatch}.")
    model.load_state_dict(saved.tensors["model"], strict=False)
    keys = saved.state["keys"]
    micro_batches = [
        MicroBatch(batch, tuple(key)) for batch, key in zip(batches, keys, strict=True)
    ]
    return micro_batches, saved.state["seed"], saved.state.get("loss", "")


def _bad_examples(runner: Runner, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
    def attempt(micro_batch: MicroBatch) -> Attempt:
        return runner.attempt([micro_batch], PassConfig())

    failing = [micro_batch for micro_batch in micro_batches if not attempt(micro_batch).ok]
    bad = []
    for micro_batch in failing or micro_batches:  # if none fails alone, their sum overflows
        bad += find_bad_examples(micro_batch, runner.split, attempt).bad
    return bad


def _origin(tracer: FaultTracer) -> str:
    """Say where the values stopped being finite."""
    if not tracer.suspects:
        return "it was so already in the input"
    site = max(tracer.suspects, key=lambda site: tracer.suspects[site])
    direction = "backward" if site.backward else "forward"
    return f"it starts at {site.operation} in {describe_pin(site.module)}, in the {direction} pass"
