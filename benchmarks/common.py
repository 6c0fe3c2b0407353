"""What the benchmarks share: a Conformer with random data, and timing things in turn."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F

from halfstep import Loss
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import PassConfig, Runner
from halfstep.models.conformer import Conformer, ConformerConfig
from halfstep.runtime.system import hardware

BASE = ConformerConfig()
CLASSES = 87
CLIP_SECONDS = 2.7
"""The mean length in AN4."""


def conformer(shape: ConformerConfig = BASE, device: str = "cpu"):
    torch.manual_seed(0)
    model = Conformer(shape, CLASSES).to(device)
    return model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def random_batch(clips: int, seconds: float = CLIP_SECONDS, bands: int = 80) -> dict:
    frames = round(100 * seconds)
    return {
        "features": torch.randn(clips, frames, bands),
        "lengths": [frames - clip % 8 for clip in range(clips)],
        "labels": torch.randint(1, CLASSES, (clips, frames // 20)),
    }


def ctc_loss(model, batch: dict) -> Loss:
    log_probs, frames = model(batch["features"], batch["lengths"])
    labels, device = batch["labels"], log_probs.device
    if torch.are_deterministic_algorithms_enabled():
        log_probs, labels = log_probs.cpu(), labels.cpu()
    counts = [labels.shape[1]] * len(labels)
    total = F.ctc_loss(log_probs.transpose(0, 1), labels, frames, counts, reduction="sum")
    return Loss(total.to(device), sum(counts))


def bare_step(model, optimizer, batch: dict, autocast=None) -> None:
    optimizer.zero_grad()
    with autocast or nullcontext():
        total, count = ctc_loss(model, batch)
    (total / count).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0, foreach=True)
    optimizer.step()


def in_turn(
    jobs: Mapping[str, Callable[[], object]], rounds: int, device: str = "cpu"
) -> dict[str, list[float]]:
    """Seconds of each job in each round, after one to warm up. The order flips every round."""
    seconds = {name: [] for name in jobs}
    for turn in range(rounds + 1):
        for name in list(jobs)[:: (-1) ** turn]:
            start = time.perf_counter()
            jobs[name]()
            hardware.synchronize(torch.device(device))
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median, and the range in brackets."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def largest(model, loss, make: Callable[[int], object], choices: PassConfig, limit: float) -> int:
    """The largest ``make(count)`` that fits in ``limit`` bytes, as ``--memory-limit`` counts them.

    It extrapolates from the peaks of smaller batches, and reports only a size that it has run.
    """
    runner = Runner(model, torch.optim.AdamW(model.parameters()), loss)

    def peak(count: int) -> int:
        return runner.attempt(
            [MicroBatch(make(count), (0,))], choices, measure_memory=True
        ).peak_bytes

    with runner.transaction(0):
        peaks = {count: peak(count) for count in ((24, 32) if choices.recompute else (8, 12))}
        while True:
            (a, at_a), (b, at_b) = list(peaks.items())[-2:]
            count = min(int(b + (limit - at_b) * (b - a) / (at_b - at_a)), 4 * b)
            if count in peaks:
                return max(n for n in peaks if peaks[n] <= limit)
            peaks[count] = peak(count)
