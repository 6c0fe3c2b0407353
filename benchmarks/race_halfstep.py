"""halfstep's runner in a race. It has a process of its own, as each peer has, to count its memory.

Its argument is a ``Job`` as JSON. It trains an epoch for each line on standard input, and answers
with a line of JSON: the FLOPs if the line is ``count``, and otherwise the time and the memory.
"""

import json
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from peers.resident import peak_bytes, reset_peak
from torch.utils.flop_counter import FlopCounterMode
from workloads import build_recipe, recipe_stepper

from halfstep.precision.formats import HALF_DTYPES, Numerics
from halfstep.runtime.system import hardware


@dataclass(frozen=True, kw_only=True)
class Job:
    """What this runner is to train. ``race.Entry`` explains the fields that the two share."""

    recipe: str
    options: dict
    precision: str
    folder: str
    """It holds ``list.csv`` and ``valid.csv``, and takes the run."""
    clips: int
    batches: int
    audio_seconds: float
    """In an epoch."""
    same_batches: bool


class _Progress(NamedTuple):
    """What an epoch trained on, and how long it waited for that."""

    audio_seconds: float
    waiting_seconds: float


class _Trainer:
    """Trains a job's recipe as a real run does: it loads and augments its data, and writes logs."""

    def __init__(self, job: Job) -> None:
        folder = Path(job.folder)
        options = dict(job.options)
        if "start_from" in options:
            options["start_from"] = Path(options["start_from"])
        self.job = job
        self.recipe = build_recipe(
            job.recipe, data=(folder / "list.csv",), valid=(folder / "valid.csv",), **options
        )
        self.stepper = recipe_stepper(
            self.recipe, job.precision, lr_factor=0.1, run_dir=folder / job.precision
        )
        self.loader = self.stepper.batches(
            self.recipe.data,
            batch_seconds=job.audio_seconds / job.batches,
            workers=4 if self.recipe.device.type == "cuda" else 1,
            save_every_seconds=None,
        )

    def time_epoch(self) -> dict:
        """Train an epoch, and return the fields of a ``race.Epoch``."""
        model = self.recipe.model
        device = self.recipe.device
        reset_peak(device.type)
        start = time.perf_counter()
        progress = self._train_epoch()
        hardware.synchronize(device)
        seconds = time.perf_counter() - start
        return {
            "precision": self.stepper.precision,
            "parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
            "seconds": seconds,
            "audio_seconds": progress.audio_seconds,
            "waiting_share": progress.waiting_seconds / seconds,
            "peak_bytes": peak_bytes(device.type),  # before the large matmuls below
            "best_matmul_rate": _best_matmul_rate(self.stepper.precision, model, device),
        }

    def count_flops(self) -> dict:
        """Train an epoch under PyTorch's FLOP counter."""
        with _flop_counter() as counter:
            progress = self._train_epoch()
        return {"flop_per_audio_second": counter.get_total_flops() / progress.audio_seconds}

    def _train_epoch(self) -> _Progress:
        step = self._step_on_the_peers_batch if self.job.same_batches else self._step_on_own_batch
        steps = [step(number) for number in range(self.job.batches)]
        return _Progress(
            audio_seconds=sum(progress.audio_seconds for progress in steps),
            waiting_seconds=sum(progress.waiting_seconds for progress in steps),
        )

    def _step_on_own_batch(self, _number: int) -> _Progress:
        report = self.stepper.step(*next(self.loader))
        return _Progress(report.audio_seconds, report.phase_seconds["data"])

    def _step_on_the_peers_batch(self, number: int) -> _Progress:
        start = time.perf_counter()
        indices = np.arange(self.job.clips) + number * self.job.clips
        micro_batches = self.recipe.data.load([indices], seed=0, epoch=0)
        loading_seconds = time.perf_counter() - start
        report = self.stepper.step(*micro_batches)
        return _Progress(report.audio_seconds, loading_seconds)


def _attention_flops(matmuls: int, query: torch.Size, key: torch.Size) -> int:
    key_frames = key[2]
    return 2 * matmuls * query.numel() * key_frames


def _flop_counter() -> FlopCounterMode:
    """Make PyTorch's counter, with formulas for the CPU's matmuls that it does not know."""

    def attention_forward(query, key, *_, **__) -> int:
        return _attention_flops(2, query, key)

    def attention_backward(_grad_output, query, key, *_, **__) -> int:
        return _attention_flops(5, query, key)

    def onednn_linear(input_shape, *_, out_shape, **__) -> int:
        return 2 * input_shape[-1] * out_shape.numel()

    aten = torch.ops.aten
    formulas = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention_forward,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention_backward,
    }
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        formulas[torch.ops.mkldnn._linear_pointwise] = onednn_linear
    return FlopCounterMode(display=False, custom_mapping=formulas)


def _best_matmul_rate(precision: str, model: torch.nn.Module, device: torch.device) -> float:
    """Return the FLOP/s of the fastest of a few large matmuls, by the kernels that a step uses."""
    size = 8192 if device.type == "cuda" else 1536
    x = torch.randn(size, size, device=device).to(HALF_DTYPES.get(precision, torch.float32))
    seconds = []
    with Numerics(precision).kernels(model, device):
        for other in (x, x.T) * 4:
            hardware.synchronize(device)
            start = time.perf_counter()
            torch.mm(x, other)
            hardware.synchronize(device)
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def main() -> None:
    """Answer requests until standard input ends."""
    hardware.tune_process()
    trainer = _Trainer(Job(**json.loads(sys.argv[1])))
    with trainer.stepper, closing(trainer.loader):
        for request in sys.stdin:
            answer = trainer.count_flops() if request.strip() == "count" else trainer.time_epoch()
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
