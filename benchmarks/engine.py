"""What the engine costs and saves. Each function gives rows of a table."""

import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import (
    BASE,
    CLASSES,
    CLIP_SECONDS,
    bare_step,
    conformer,
    ctc_loss,
    in_turn,
    largest,
    random_batch,
    ratios,
    spread,
)
from torch import nn

from halfstep import Stepper
from halfstep.data.batching.plan import EpochPlan
from halfstep.engine.step.runner import PassConfig
from halfstep.ops.mmi import mmi_losses
from halfstep.precision.formats import Numerics
from halfstep.recipes.mmi.clips import Batch
from halfstep.recipes.mmi.graphs import numerators
from halfstep.recipes.mmi.recipe import loss as mmi_loss
from halfstep.recipes.mmi.recogniser import MmiConformer

CPU = torch.device("cpu")
Rows = list[tuple[str, str]]


def overhead() -> Rows:
    """Against a bare loop in the same arithmetic. The batch is small, which favours that loop."""
    batch, rows = random_batch(8), []
    for precision in ("fp32", "fp16"):
        numerics, (model, optimizer) = Numerics(precision), conformer()

        def bare(numerics=numerics, model=model, optimizer=optimizer) -> None:
            with numerics.kernels(model, CPU):
                bare_step(model, optimizer, batch, numerics.forward(CPU))

        with tempfile.TemporaryDirectory() as folder:
            stepper = Stepper(*conformer(), ctc_loss, precision, None, 2.0, folder, loss_scale=256)

            def watched(stepper=stepper) -> None:
                stepper._run.state.next_watch = 0
                stepper.step(batch)

            jobs = {"bare": bare, "ours": partial(stepper.step, batch)}
            seconds = in_turn(jobs | ({"watched": watched} if precision == "fp16" else {}), 8)
            stepper.close()
        added = ratios(seconds["ours"], seconds["bare"])
        rows.append((f"step / bare loop's, base, {precision}", spread(added, ".3f")))
    interval = stepper._run.state.next_watch - stepper.steps
    cost = [(ratio - 1) / interval for ratio in ratios(seconds["watched"], seconds["ours"])]
    return [*rows, (f"watching fp16's range, every {interval} steps, adds", spread(cost, ".2%"))]


def mmi_share() -> Rows:
    """At ``base``, with LibriSpeech's phones, clips and pace of speech, and two ways for a word."""
    rng, rows = np.random.default_rng(0), []
    for clips, seconds in ((32, CLIP_SECONDS), (8, 13)):
        ways = rng.integers(3, CLASSES, (clips, round(2.7 * seconds), 2, 4)).tolist()
        said = [[list(map(tuple, word)) for word in words] for words in ways]
        plain, model = random_batch(clips, seconds), MmiConformer(BASE, CLASSES)
        batch = Batch(
            *(plain["features"], plain["lengths"], plain["labels"], [1] * clips, [], []),
            graphs=numerators(said),
        )
        stepper = Stepper(model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True), mmi_loss)
        with torch.no_grad():
            log_probs, frames = model(batch.features, batch.lengths)

        def alone(x=log_probs, frames=frames, batch=batch, model=model) -> None:
            mmi_losses(x.requires_grad_(), frames, batch.graphs, model.bigram).sum().backward()

        times = in_turn({"step": partial(stepper.step, batch), "loss": alone}, 3)
        what = f"LF-MMI's share of a base step, {clips} clips of {seconds} s, {stepper.precision}"
        rows.append((what, spread(ratios(times["loss"], times["step"]), ".1%")))
    return rows


def rehearsal() -> Rows:
    def squares(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return model(x)[0].float().square().mean()

    def unrolled(cell: nn.Module, x: torch.Tensor) -> torch.Tensor:
        state = None
        for frame in x:
            state = cell(frame, state)
        return state[0].float().square().mean()

    layer = nn.TransformerEncoderLayer(128, 4, 512)
    transformer = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    cases = {
        "base Conformer": (conformer()[0], ctc_loss, random_batch(4)),
        "small transformer": (transformer, squares, torch.randn(100, 8, 128)),
        "LSTM": (nn.LSTM(80, 256, 2), squares, torch.randn(100, 16, 80)),
        "unrolled LSTMCell": (nn.LSTMCell(80, 256), unrolled, torch.randn(200, 16, 80)),
    }
    rows = []
    for name, (model, loss_fn, batch) in cases.items():
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        steppers = {
            precision: Stepper(model, optimizer, loss_fn, precision, loss_scale=256)
            for precision in ("fp32", "tf32", "bf16", "fp16")
        }
        seconds = in_turn({p: partial(stepper.step, batch) for p, stepper in steppers.items()}, 3)
        costs = (f"{p} {spread(ratios(seconds[p], seconds['fp32']))}" for p in list(steppers)[1:])
        rows.append((f"step / fp32's, {name}", ", ".join(costs)))
    return rows


def largest_batch(budget_bytes: int = 10**9) -> Rows:
    cases = {precision: PassConfig().at(precision) for precision in ("fp32", "bf16", "fp16")}
    cases["fp16 with checkpointing"] = replace(cases["fp16"], recompute=True)
    model, _ = conformer()
    found = {k: largest(model, ctc_loss, random_batch, v, budget_bytes) for k, v in cases.items()}
    return [
        (
            f"largest batch in {budget_bytes / 1e9:g} GB, base, {name}",
            f"{clips * CLIP_SECONDS:.0f} s, {clips / found['fp32']:.2f} times fp32's",
        )
        for name, clips in found.items()
    ]


def two_processes() -> Rows:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", str(Path(__file__).with_name("two_processes.py"))]
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // 2, 1))}
    out = subprocess.run(
        command, env=os.environ | threads, stdout=subprocess.PIPE, check=True
    ).stdout
    return [("two processes, base: speed / stock DDP's", spread(json.loads(out)))]


def planning() -> Rows:
    seconds = np.random.default_rng(0).uniform(1, 30, 1_000_000)
    tracemalloc.start()
    start = time.perf_counter()
    EpochPlan(seconds, 600, 0, 0)
    elapsed, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [("planning an epoch of a million utterances", f"{elapsed:.2f} s, {peak / 1e6:.0f} MB")]
