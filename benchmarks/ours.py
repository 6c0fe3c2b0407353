"""halfstep's side of a race. It has a process of its own, as each peer has, to count its memory.

It takes its orders as JSON, and trains an epoch for each line on standard input.
"""

import json
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from peers.resident import forget_peak, peak_bytes
from torch.utils.flop_counter import FlopCounterMode

from halfstep import Options, Stepper
from halfstep.precision.formats import HALF, Numerics
from halfstep.recipes import registry
from halfstep.runtime.system import hardware


def counting() -> FlopCounterMode:
    """PyTorch's counter, with the products that it does not know."""
    aten = torch.ops.aten

    def attention(passes: int, first: int):
        def count(*shapes, **_) -> int:
            query, key = shapes[first : first + 2]
            return 2 * passes * query.numel() * key[2]

        return count

    more = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention(2, 0),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention(5, 1),
    }
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        more[torch.ops.mkldnn._linear_pointwise] = lambda x, *_, out_shape, **__: (
            2 * x[-1] * out_shape.numel()
        )
    return FlopCounterMode(display=False, custom_mapping=more)


def best_product_rate(precision: str, model: torch.nn.Module, device: torch.device) -> float:
    """FLOP/s of the fastest of a few large products, by the kernels that a step uses."""
    size, seconds = 8192 if device.type == "cuda" else 1536, []
    x = torch.randn(size, size, device=device).to(HALF.get(precision, torch.float32))
    with Numerics(precision).kernels(model, device):
        for other in (x, x.T) * 4:
            hardware.synchronize(device)
            start = time.perf_counter()
            torch.mm(x, other)
            hardware.synchronize(device)
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def serve(orders: dict) -> None:
    hardware.tune_process()
    folder, clips, count = Path(orders["folder"]), orders["clips"], orders["batches"]
    given = {k: Path(v) if k == "start_from" else v for k, v in orders["options"].items()}
    options = Options(data=(folder / "list.csv",), valid=(folder / "valid.csv",), **given)
    recipe = registry.build(orders["recipe"], options)
    parts = recipe.model, recipe.optimizer, recipe.loss, orders["precision"], lambda _: 0.1
    stepper = Stepper(*parts, recipe.clip_norm, folder / orders["precision"], split=recipe.split)
    feed = stepper.batches(
        recipe.data,
        batch_seconds=orders["audio_seconds"] / count,
        workers=4 if recipe.device.type == "cuda" else 1,
        save_every_seconds=None,
    )

    def step(number: int) -> tuple[float, float]:
        """Seconds of audio, and of waiting for it."""
        if not orders["same_batches"]:
            report = stepper.step(*next(feed))
            return report.audio_seconds, report.phase_seconds["data"]
        start = time.perf_counter()
        batches = recipe.data.load([np.arange(clips) + number * clips], 0, 0)
        loading, report = time.perf_counter() - start, stepper.step(*batches)
        return report.audio_seconds, loading

    size = sum(p.numel() for p in recipe.model.parameters() if p.requires_grad)
    with stepper, closing(feed):
        for line in sys.stdin:
            if line.strip() == "count":
                with counting() as counter:
                    audio = sum(step(number)[0] for number in range(count))
                answer = {"flop_an_audio_second": counter.get_total_flops() / audio}
            else:
                forget_peak(recipe.device.type)
                start = time.perf_counter()
                audio, waited = np.sum(list(map(step, range(count))), axis=0)
                hardware.synchronize(recipe.device)
                seconds = time.perf_counter() - start
                answer = {"precision": stepper.precision, "parameters": size, "seconds": seconds}
                answer |= {"audio_seconds": audio, "waited": waited / seconds}
                answer["peak_bytes"] = peak_bytes(recipe.device.type)
                answer["best_rate"] = best_product_rate(
                    stepper.precision, recipe.model, recipe.device
                )
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
