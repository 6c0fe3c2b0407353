"""What the engine costs and saves on a CPU. Each public function returns rows of the table."""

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
from batch_limit import largest_batch_size
from timing import Row, median_and_range, ratios, time_in_turn
from torch import nn
from workloads import (
    AN4_CLIP_SECONDS,
    BASE_CONFORMER,
    CONFORMER_CLASSES,
    CONFORMER_CLIP_NORM,
    bare_step,
    conformer_and_optimizer,
    conformer_batch,
    ctc_loss,
)

from halfstep import Stepper
from halfstep.data.batching.plan import EpochPlan
from halfstep.engine.step.pass_config import PassConfig
from halfstep.ops.mmi import mmi_losses
from halfstep.precision.formats import Numerics
from halfstep.recipes.mmi.clips import Batch as MmiBatch
from halfstep.recipes.mmi.graphs import numerators
from halfstep.recipes.mmi.recipe import loss as mmi_loss
from halfstep.recipes.mmi.recogniser import MmiConformer

CPU = torch.device("cpu")

# LibriSpeech's pace of speech, with two pronunciations for every word.
_WORDS_PER_SECOND = 2.7
_PHONES_PER_WORD = 4
_PRONUNCIATIONS_PER_WORD = 2


def overhead() -> list[Row]:
    """Time a step against a bare loop's in the same precision, and the watching of fp16's range.

    The batch is small, which favours the bare loop.
    """
    batch = conformer_batch(clips=8)
    return [*_overhead_in("fp32", batch), *_overhead_in("fp16", batch)]


def _overhead_in(precision: str, batch: dict) -> list[Row]:
    numerics = Numerics(precision)
    model, optimizer = conformer_and_optimizer()

    def bare() -> None:
        with numerics.kernels(model, CPU):
            bare_step(model, optimizer, batch, numerics.forward(CPU))

    def watched() -> None:
        stepper._run.state.next_watch = 0
        stepper.step(batch)

    with tempfile.TemporaryDirectory() as run_dir:
        stepper = Stepper(
            *conformer_and_optimizer(),
            ctc_loss,
            precision=precision,
            clip_norm=CONFORMER_CLIP_NORM,
            run_dir=run_dir,
            loss_scale=256,
        )
        jobs = {"bare": bare, "halfstep": partial(stepper.step, batch)}
        if precision == "fp16":
            jobs["watched"] = watched
        seconds = time_in_turn(jobs, rounds=8)
        stepper.close()

    slowdowns = ratios(seconds["halfstep"], seconds["bare"])
    rows = [Row(f"step / bare loop's, base, {precision}", median_and_range(slowdowns, ".3f"))]
    if precision == "fp16":
        interval = stepper._run.state.next_watch - stepper.steps
        watched_slowdowns = ratios(seconds["watched"], seconds["halfstep"])
        costs = [(slowdown - 1) / interval for slowdown in watched_slowdowns]
        measure = f"watching fp16's range, every {interval} steps, adds"
        rows.append(Row(measure, median_and_range(costs, ".2%")))
    return rows


def mmi_share() -> list[Row]:
    """Measure the share of a ``base`` step that the LF-MMI loss takes, on short and long clips."""
    rng = np.random.default_rng(0)
    return [
        _mmi_share_of(clips=32, seconds=AN4_CLIP_SECONDS, rng=rng),
        _mmi_share_of(clips=8, seconds=13, rng=rng),  # LibriSpeech's mean length
    ]


def _mmi_batch(clips: int, seconds: float, rng: np.random.Generator) -> MmiBatch:
    words = round(_WORDS_PER_SECOND * seconds)
    size = (clips, words, _PRONUNCIATIONS_PER_WORD, _PHONES_PER_WORD)
    transcripts = []
    for transcript in rng.integers(3, CONFORMER_CLASSES, size).tolist():
        transcripts.append([list(map(tuple, pronunciations)) for pronunciations in transcript])
    batch = conformer_batch(clips, seconds)
    return MmiBatch(
        features=batch["features"],
        lengths=batch["lengths"],
        labels=batch["labels"],
        label_lengths=[1] * clips,
        ids=[],
        seconds=[],
        graphs=numerators(transcripts),
    )


def _mmi_share_of(clips: int, seconds: float, rng: np.random.Generator) -> Row:
    batch = _mmi_batch(clips, seconds, rng)
    model = MmiConformer(BASE_CONFORMER, CONFORMER_CLASSES)
    stepper = Stepper(model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), mmi_loss)
    with torch.no_grad():
        log_probs, frames = model(batch.features, batch.lengths)

    def loss_alone() -> None:
        mmi_losses(log_probs.requires_grad_(), frames, batch.graphs, model.bigram).sum().backward()

    times = time_in_turn({"step": partial(stepper.step, batch), "loss": loss_alone}, rounds=3)
    measure = f"LF-MMI's share of a base step, {clips} clips of {seconds} s, {stepper.precision}"
    return Row(measure, median_and_range(ratios(times["loss"], times["step"]), ".1%"))


def _mean_square(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return model(x)[0].float().square().mean()


def _unrolled_mean_square(cell: nn.Module, x: torch.Tensor) -> torch.Tensor:
    state = None
    for frame in x:
        state = cell(frame, state)
    return state[0].float().square().mean()


def rehearsal() -> list[Row]:
    """Time a step in each precision that a CPU rehearses (emulates), against a step in fp32."""
    layer = nn.TransformerEncoderLayer(d_model=128, nhead=4, dim_feedforward=512)
    transformer = nn.TransformerEncoder(layer, num_layers=2, enable_nested_tensor=False)
    conformer, _ = conformer_and_optimizer()
    cases = {
        "base Conformer": (conformer, ctc_loss, conformer_batch(clips=4)),
        "small transformer": (transformer, _mean_square, torch.randn(100, 8, 128)),
        "LSTM": (nn.LSTM(80, 256, num_layers=2), _mean_square, torch.randn(100, 16, 80)),
        "unrolled LSTMCell": (
            nn.LSTMCell(80, 256),
            _unrolled_mean_square,
            torch.randn(200, 16, 80),
        ),
    }
    rehearsed = ("tf32", "bf16", "fp16")
    rows = []
    for name, (model, loss_fn, batch) in cases.items():
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        jobs = {}
        for precision in ("fp32", *rehearsed):
            stepper = Stepper(model, optimizer, loss_fn, precision, loss_scale=256)
            jobs[precision] = partial(stepper.step, batch)
        seconds = time_in_turn(jobs, rounds=3)
        costs = []
        for precision in rehearsed:
            slowdowns = ratios(seconds[precision], seconds["fp32"])
            costs.append(f"{precision} {median_and_range(slowdowns)}")
        rows.append(Row(f"step / fp32's, {name}", ", ".join(costs)))
    return rows


def largest_batch(limit_bytes: int = 10**9) -> list[Row]:
    """Find the ``base`` Conformer's largest batch within a memory limit, in each precision."""
    configs = {
        precision: PassConfig().with_precision(precision) for precision in ("fp32", "bf16", "fp16")
    }
    configs["fp16 with checkpointing"] = replace(configs["fp16"], recompute=True)
    model, _ = conformer_and_optimizer()
    sizes = {
        name: largest_batch_size(model, ctc_loss, conformer_batch, config, limit_bytes)
        for name, config in configs.items()
    }
    rows = []
    for name, clips in sizes.items():
        measure = f"largest batch in {limit_bytes / 1e9:g} GB, base, {name}"
        result = f"{clips * AN4_CLIP_SECONDS:.0f} s, {clips / sizes['fp32']:.2f} times fp32's"
        rows.append(Row(measure, result))
    return rows


def two_processes() -> list[Row]:
    """Time two processes under ``Stepper`` against two under DistributedDataParallel."""
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    flags = ["--standalone", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("two_processes.py")
    threads_each = max(torch.get_num_threads() // 2, 1)
    output = subprocess.check_output(
        [*torchrun, *flags, script], env=os.environ | {"OMP_NUM_THREADS": str(threads_each)}
    )
    speedups = json.loads(output)
    return [Row("two processes, base: speed / PyTorch DDP's", median_and_range(speedups))]


def planning() -> list[Row]:
    """Measure the time and memory that planning an epoch of a million utterances takes."""
    durations = np.random.default_rng(0).uniform(1, 30, size=1_000_000)
    batch_seconds = 600
    tracemalloc.start()
    start = time.perf_counter()
    EpochPlan(durations, batch_seconds, seed=0, epoch=0)
    elapsed = time.perf_counter() - start
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    result = f"{elapsed:.2f} s, {peak_bytes / 1e6:.0f} MB"
    return [Row("planning an epoch of a million utterances", result)]
