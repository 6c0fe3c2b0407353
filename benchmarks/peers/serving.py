"""What the peers' scripts share. Each runs in a process of its own, without halfstep.

A script takes its name, an ``.npz`` file of batches and a device. At the first request it chooses
its precision. For each further one it trains an epoch, and answers with the seconds and the memory.
"""

import importlib
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import protocol
import torch
from resident import peak_bytes, reset_peak

NAME, WORK_FILE, DEVICE = sys.argv[1:]
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}

_MAX_TRIAL_STEPS = 5
_TRIAL_SECONDS = 0.25
"""A precision's trial takes no further step after this long."""

Batch = list[torch.Tensor]


def read_batches(*fields: str) -> tuple[list[Batch], dict]:
    """Wait for the start. Return these fields of each batch on the device, and the whole file."""
    protocol.connect()
    importlib.import_module("torch._dynamo")  # which the first optimizer would
    protocol.next_request()
    torch.backends.cuda.matmul.allow_tf32 = DEVICE == "cuda" and not NAME.endswith("/defaults")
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


def _candidate_precisions() -> list[str]:
    """List the precisions that are worth timing a step in."""
    if DEVICE == "cuda":
        return ["tf32", *HALF]

    def matmul_seconds(dtype: torch.dtype) -> float:
        x = torch.ones(384, 384, dtype=dtype)
        return min(seconds_of(torch.mm, x, x) for _ in range(5))

    with protocol.alone():
        bf16_is_slow = matmul_seconds(torch.bfloat16) > 1.5 * matmul_seconds(torch.float32)
    return ["fp32"] if bf16_is_slow else ["fp32", "bf16"]


def fastest_precision(step: Callable[[str], None]) -> str:
    """Return the precision in which ``step(precision)`` is fastest, once each is warmed up."""
    precisions = _candidate_precisions()
    if len(precisions) == 1:
        return precisions[0]
    for precision in precisions:
        seconds_of(step, precision)

    def best_seconds(precision: str) -> float:
        samples = []
        while len(samples) < _MAX_TRIAL_STEPS and sum(samples) < _TRIAL_SECONDS:
            samples.append(seconds_of(step, precision))
        return min(samples)

    with protocol.alone():
        seconds = {precision: best_seconds(precision) for precision in precisions}
    listed = ", ".join(f"{name} {1000 * elapsed:.0f} ms" for name, elapsed in seconds.items())
    print(f"A step takes {listed}.", flush=True)
    return min(precisions, key=seconds.get)


def report_start() -> None:
    """Answer the first request, and give back the memory that the trial of precisions took."""
    peak = peak_bytes(DEVICE)
    torch.cuda.empty_cache()
    protocol.answer(peak_bytes=peak)


def report_epoch(model: torch.nn.Module, precision: str, seconds: float) -> None:
    """Answer a request for an epoch, and start the next epoch's peak afresh."""
    peak = peak_bytes(DEVICE)
    reset_peak(DEVICE)
    parameters = sum(p.numel() for p in model.parameters() if p.requires_grad)
    protocol.answer(precision=precision, parameters=parameters, seconds=seconds, peak_bytes=peak)


def plain_loop(
    model: torch.nn.Module, loss_fn: Callable, clip_norm: float
) -> Callable[[list[Batch], str], None]:
    """Make ``train(batches, precision)``, with ``loss_fn(model, *batch)`` and a fused optimizer."""
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), lr=1e-4, fused=True)
    fp16_scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
    no_scaler = torch.amp.GradScaler(DEVICE, enabled=False)

    def train(batches: list[Batch], precision: str) -> None:
        scaler = fp16_scaler if precision == "fp16" else no_scaler
        for batch in batches:
            with autocast(precision):
                loss = loss_fn(model, *batch)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm, foreach=True)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    return train


def serve(
    model: torch.nn.Module, loss_fn: Callable, batches: list[Batch], clip_norm: float
) -> None:
    """Train in a plain loop, on request."""
    serve_training(model, plain_loop(model, loss_fn, clip_norm), batches)


def serve_training(
    model: torch.nn.Module, train: Callable[[list[Batch], str], None], batches: list[Batch]
) -> None:
    """Call ``train(batches, precision)`` on request.

    It runs in its fastest precision, unless a name like ``torchaudio/fp32`` fixes one.
    """
    _, _, precision = NAME.partition("/")
    if not precision:
        precision = fastest_precision(partial(train, [batches[len(batches) // 2]]))
    report_start()
    while True:
        protocol.next_request()
        report_epoch(model, precision, seconds_of(train, batches, precision))
