"""What the peers' scripts share. Each runs in a process of its own, without halfstep.

A script takes its name, an ``.npz`` file of batches and a device. It trains an epoch for each line
on standard input, and answers with the seconds that it took.
"""

import json
import sys
import time

import numpy as np
import torch
from resident import forget_peak, peak_bytes

NAME, WORK, DEVICE = sys.argv[1:]
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def read_batches(*fields: str) -> tuple[list[list[torch.Tensor]], dict]:
    """The batches, ready on the device, and whatever else the file holds."""
    arrays = dict(np.load(WORK))
    numbers = range(arrays["batches"])
    return [
        [torch.tensor(arrays[f"{f}{i}"], device=DEVICE) for f in fields] for i in numbers
    ], arrays


def timed(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def candidates() -> list[str]:
    if DEVICE == "cuda":
        return ["tf32", *HALF]

    def product_seconds(dtype: torch.dtype) -> float:
        x = torch.ones(384, 384, dtype=dtype)
        return min(timed(torch.mm, x, x) for _ in range(5))

    is_hopeless = product_seconds(torch.bfloat16) > 1.5 * product_seconds(torch.float32)
    return ["fp32"] if is_hopeless else ["fp32", "bf16"]


def fastest(step, precisions: list[str]) -> str:
    """By ``step(precision)``, the second time round."""
    if len(precisions) == 1:
        return precisions[0]
    return min(precisions, key=lambda name: [timed(step, name) for _ in range(2)][1])


def answer(model: torch.nn.Module, precision: str, seconds: float) -> None:
    size = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    facts = {"precision": precision, "parameters": size, "seconds": seconds}
    facts["peak_bytes"] = peak_bytes(DEVICE)
    forget_peak(DEVICE)
    print(json.dumps(facts), file=sys.__stdout__, flush=True)


def serve(model: torch.nn.Module, loss, batches: list, clip_norm: float) -> None:
    """A plain loop with a fused optimizer. A name like ``torchaudio/fp32`` fixes the precision."""
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), 1e-4, fused=True)
    scalers = {on: torch.amp.GradScaler(DEVICE, 1024, enabled=on) for on in (False, True)}
    torch.backends.cuda.matmul.allow_tf32 = DEVICE == "cuda"

    def train(batches: list, precision: str) -> None:
        scaler = scalers[precision == "fp16"]
        for batch in batches:
            with torch.autocast(DEVICE, HALF.get(precision), precision in HALF):
                value = loss(*batch)
            optimizer.zero_grad()
            scaler.scale(value).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm, foreach=True)
            scaler.step(optimizer)
            scaler.update()

    precision = fastest(lambda name: train(batches[:1], name), NAME.split("/")[1:] or candidates())
    for _ in sys.stdin:
        answer(model, precision, timed(train, batches, precision))
