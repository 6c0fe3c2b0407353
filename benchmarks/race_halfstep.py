"""halfstep's runner in a race. It has a process of its own, as each peer has, to count its memory.

It is asked to ``start``, which takes the first step, then to ``warm up``, and then for each
``epoch``. ``count`` asks for an epoch's FLOPs.
"""

import importlib
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import race_data
import torch
from peers import protocol
from peers.resident import peak_bytes, reset_peak
from race_entries import Entry
from torch.utils.flop_counter import FlopCounterMode
from workloads import FINE_TUNING_RECIPES, recipe_stepper

from halfstep import Examples, StepReport
from halfstep.data.batching.shaped_plan import ShapedExamples
from halfstep.engine import fit
from halfstep.engine.autotune import timing
from halfstep.precision.formats import HALF_DTYPES, Numerics
from halfstep.runtime.system import hardware

_MAX_WARM_UP_EPOCHS = 4
_MAX_PADDED_BATCHES = 4
"""A micro-batch may be this many times a batch's seconds, so that none is split."""


class _GraphCounter:
    """Counts the CUDA graphs that this process records."""

    def __init__(self) -> None:
        self.count = 0
        begin = torch.cuda.CUDAGraph.capture_begin

        def counted_begin(*arguments, **keywords):
            self.count += 1
            return begin(*arguments, **keywords)

        torch.cuda.CUDAGraph.capture_begin = counted_begin


def _hold_trials_alone() -> None:
    """Have all other runners paused while the engine times precisions or fast paths."""
    repeat = timing.Stopwatch._repeat

    def warm_up_and_repeat_alone(stopwatch, micro_batch, config, *arguments):
        stopwatch._runner.attempt([micro_batch], config)  # nobody need wait for a compiler
        with protocol.alone():
            return repeat(stopwatch, micro_batch, config, *arguments)

    timing.Stopwatch._repeat = warm_up_and_repeat_alone
    timing._in_turn = protocol.alone()(timing._in_turn)


def _repeat_the_first_epoch() -> None:
    """Give every epoch the batches and the augmentation of the first, as the peers' have.

    A long run has soon seen all of its shapes. A race is too short for that.
    """
    load = Examples.load

    def load_first_epoch(examples, micro_batches, seed, epoch, share=slice(None)):
        return load(examples, micro_batches, seed, 0, share)

    def of_first_epoch(plan):
        return lambda examples, batch_seconds, seed, _epoch: plan(examples, batch_seconds, seed, 0)

    Examples.load = load_first_epoch
    for examples_class in (Examples, ShapedExamples):
        examples_class.plan = of_first_epoch(examples_class.plan)


class _Trainer:
    """Trains a recipe as a real run does: it loads and augments its data, and writes logs."""

    def __init__(self, request: dict) -> None:
        """``request`` has ``paths`` if the runner takes these fast paths without a trial."""
        folder = Path(request["folder"])
        self.entry = Entry(**request["entry"])
        self.graphs = _GraphCounter()
        self.events: Counter[str] = Counter()
        self.recipe = race_data.build(self.entry, folder, request["device"])
        self.stepper = recipe_stepper(
            self.recipe,
            request["precision"],
            lr_factor=0.1,
            seed=0,
            run_dir=folder / request["run"],
        )
        self.stepper._run.state.paths = request["paths"]
        self.stepper._transaction.tuner.has_reported_costs = True

        examples = self.recipe.data
        mean_seconds = float(examples.lengths.mean())
        if self.entry.options.get("whole_window"):
            # Every clip costs the same, so the batches have equal numbers of them, as the peer's.
            count = len(examples.lengths)
            clips = torch.utils.data.Subset(examples.dataset, range(count))
            examples = replace(examples, dataset=clips, seconds=np.full(count, mean_seconds))
        batch_seconds = self.entry.clips * mean_seconds
        max_duration = None
        if self.recipe.device.type == "cuda":
            # The search for the most that fits would take the other runners' memory.
            max_duration = _MAX_PADDED_BATCHES * batch_seconds
            _repeat_the_first_epoch()
        self.loader = self.stepper.batches(
            examples,
            batch_seconds=batch_seconds,
            max_duration=max_duration,
            workers=fit.default_workers(self.recipe.device),
            save_every_seconds=None,
        )

    def start(self) -> dict:
        """Take the first step, with its trials, and say what those have chosen."""
        self._step(0)
        hardware.synchronize(self.recipe.device)
        peak = peak_bytes(self.recipe.device.type)
        torch.cuda.empty_cache()
        return self._choices() | {"peak_bytes": peak}

    def warm_up(self) -> dict:
        """Train until an epoch records no graph, and say how many there are."""
        for _ in range(_MAX_WARM_UP_EPOCHS):
            graphs_before = self.graphs.count
            self._train_epoch()
            if self.graphs.count == graphs_before:
                break
        hardware.synchronize(self.recipe.device)
        return {"graphs": self.graphs.count}

    def time_epoch(self) -> dict:
        """Train an epoch, and return the fields of a ``race.Epoch``."""
        model = self.recipe.model
        device = self.recipe.device
        graphs_before = self.graphs.count
        reset_peak(device.type)
        start = time.perf_counter()
        reports = self._train_epoch()
        hardware.synchronize(device)
        seconds = time.perf_counter() - start

        waiting_seconds = sum(report.phase_seconds.get("data", 0) for report in reports)
        answer = self._choices() | {
            "parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
            "seconds": seconds,
            "audio_seconds": sum(report.audio_seconds for report in reports),
            "peak_bytes": peak_bytes(device.type),  # before the large matmuls below
            "waiting_share": waiting_seconds / seconds,
            "graphs_recorded": self.graphs.count - graphs_before,
            "skipped_steps": [report.applied for report in reports].count(False),
            "events": self.events,
        }
        if device.type == "cpu":
            answer["best_matmul_rate"] = _best_matmul_rate(self.stepper.precision, model, device)
        return answer

    def count_flops(self) -> dict:
        """Train an epoch under PyTorch's FLOP counter."""
        with _flop_counter() as counter:
            audio_seconds = sum(report.audio_seconds for report in self._train_epoch())
        return {"flop_per_audio_second": counter.get_total_flops() / audio_seconds}

    def _choices(self) -> dict:
        return {"precision": self.stepper.precision, "paths": self.stepper._run.state.paths or []}

    def _train_epoch(self) -> list[StepReport]:
        return [self._step(number) for number in range(self.entry.batches)]

    def _step(self, number: int) -> StepReport:
        if self.entry.same_batches:
            report = self._step_on_the_peers_batch(number)
        else:
            report = self.stepper.step(*next(self.loader))
        self.events.update(event.kind for event in report.events)
        return report

    def _step_on_the_peers_batch(self, number: int) -> StepReport:
        start = time.perf_counter()
        indices = race_data.peer_batch_indices(self.entry, self.recipe.data.lengths)[number]
        micro_batches = self.recipe.data.load([indices], seed=0, epoch=0)
        loading_seconds = time.perf_counter() - start
        return replace(self.stepper.step(*micro_batches), phase_seconds={"data": loading_seconds})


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
    size = 1536
    x = torch.randn(size, size, device=device).to(HALF_DTYPES.get(precision, torch.float32))
    seconds = []
    with Numerics(precision).kernels(model, device):
        for other in (x, x.T) * 4:
            start = time.perf_counter()
            torch.mm(x, other)
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def main() -> None:
    """Answer requests until there are no more. The argument is the recipe's name."""
    protocol.connect()
    hardware.tune_process()
    _hold_trials_alone()
    if sys.argv[1] in FINE_TUNING_RECIPES:  # while the data is being prepared
        importlib.import_module("transformers.modeling_utils")
    importlib.import_module("torch._dynamo")  # which the first optimizer would

    trainer = _Trainer(protocol.next_request())
    protocol.answer(**trainer.start())
    actions = {
        "warm up": trainer.warm_up,
        "epoch": trainer.time_epoch,
        "count": trainer.count_flops,
    }
    while True:
        protocol.answer(**actions[protocol.next_request()["action"]]())


if __name__ == "__main__":
    main()
