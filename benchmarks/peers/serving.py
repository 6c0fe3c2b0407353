"""What the peers' scripts share. Each runs in a process of its own, without halfstep.

A script takes its name, an ``.npz`` file of batches and a device. It trains an epoch for each line
on standard input, and answers with a line of JSON that has the seconds and the peak memory.
"""

import json
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from resident import peak_bytes, reset_peak

NAME, WORK_FILE, DEVICE = sys.argv[1:]
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}

Batch = list[torch.Tensor]


def read_batches(*fields: str) -> tuple[list[Batch], dict]:
    """Return these fields of each batch, ready on the device, and all that the file holds."""
    arrays = dict(np.load(WORK_FILE))
    batches = []
    for number in range(arrays["batches"]):
        batch = [torch.tensor(arrays[f"{field}{number}"], device=DEVICE) for field in fields]
        batches.append(batch)
    return batches, arrays


def autocast(precision: str) -> torch.autocast:
    """Return the context for a forward pass, which does nothing in fp32 and tf32."""
    return torch.autocast(DEVICE, dtype=HALF.get(precision), enabled=precision in HALF)


def seconds_of(function: Callable, *arguments: object) -> float:
    """Time a call, with the work that it queues on a GPU."""
    start = time.perf_counter()
    function(*arguments)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def candidate_precisions() -> list[str]:
    """List the precisions that are worth timing a step in."""
    if DEVICE == "cuda":
        return ["tf32", *HALF]

    def matmul_seconds(dtype: torch.dtype) -> float:
        x = torch.ones(384, 384, dtype=dtype)
        return min(seconds_of(torch.mm, x, x) for _ in range(5))

    bf16_is_slow = matmul_seconds(torch.bfloat16) > 1.5 * matmul_seconds(torch.float32)
    return ["fp32"] if bf16_is_slow else ["fp32", "bf16"]


def fastest_precision(step: Callable[[str], None], precisions: list[str]) -> str:
    """Return the precision in which ``step(precision)`` is fastest, after one call to warm up."""
    if len(precisions) == 1:
        return precisions[0]

    def warm_seconds(precision: str) -> float:
        seconds_of(step, precision)
        return seconds_of(step, precision)

    return min(precisions, key=warm_seconds)


def report_epoch(model: torch.nn.Module, precision: str, seconds: float) -> None:
    """Answer the race on the real standard output, and start the next epoch's peak afresh."""
    answer = {
        "precision": precision,
        "parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "seconds": seconds,
        "peak_bytes": peak_bytes(DEVICE),
    }
    reset_peak(DEVICE)
    print(json.dumps(answer), file=sys.__stdout__, flush=True)


def serve(
    model: torch.nn.Module, loss_fn: Callable, batches: list[Batch], clip_norm: float
) -> None:
    """Train on ``loss_fn(model, *batch)`` in a plain loop with a fused optimizer, on request.

    It runs in its fastest precision, unless a name like ``torchaudio/fp32`` fixes one.
    """
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), lr=1e-4, fused=True)
    fp16_scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
    no_scaler = torch.amp.GradScaler(DEVICE, enabled=False)
    torch.backends.cuda.matmul.allow_tf32 = DEVICE == "cuda"

    def train(batches: list[Batch], precision: str) -> None:
        scaler = fp16_scaler if precision == "fp16" else no_scaler
        for batch in batches:
            with autocast(precision):
                loss = loss_fn(model, *batch)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm, foreach=True)
            scaler.step(optimizer)
            scaler.update()

    _, _, precision = NAME.partition("/")
    if not precision:
        precision = fastest_precision(lambda name: train(batches[:1], name), candidate_precisions())
    for _ in sys.stdin:
        report_epoch(model, precision, seconds_of(train, batches, precision))
