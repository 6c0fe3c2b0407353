"""The engine on a GPU: the rehearsal's faithfulness, healing, resuming, and its own cost."""

import copy
import statistics
import subprocess
import sys
import time
from functools import partial

import torch
from common import BASE, bare_step, conformer, ctc_loss, in_turn, random_batch, ratios, spread
from gpu_rig import Rig, Skipped, gradient
from jobs import make_corpus
from probes import FAULTS, IN_FP32, IN_HALF, whole_lstm
from torch import nn

from halfstep import Examples, Stepper
from halfstep.engine.autotune import precision_trial
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import PassConfig, Runner
from halfstep.models.conformer import ConformerConfig
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.precision.formats import HALF, Numerics, needs_loss_scale
from halfstep.runtime.system import hardware
from halfstep.runtime.timers import PhaseTimer

SMALL = ConformerConfig(front_channels=8, width=32, layers=2, hidden=64, kernel=7)


def _model(rig: Rig):
    return conformer(BASE if rig.is_gpu else SMALL, rig.device)


def _batch(rig: Rig) -> dict:
    return random_batch(48, 10) if rig.is_gpu else random_batch(8, 2)


def rehearsed_dtypes(rig: Rig):
    def dtypes(precision: str, device: torch.device) -> list:
        numerics, x = Numerics(precision), torch.rand(4, 4).to(device, HALF[precision])
        with numerics.kernels(nn.Identity(), device), numerics.forward(device):
            return [probe(x).dtype for probe in (*IN_FP32, *IN_HALF)]

    differences = [
        f"{precision} probe {number}: {real}"
        for precision in HALF
        for number, (rehearsed, real) in enumerate(
            zip(*(dtypes(precision, torch.device(d)) for d in ("cpu", rig.device)), strict=True)
        )
        if rehearsed != real
    ]
    # cuDNN's recurrent layers stay in fp16 under bf16, which is safe only with a loss scale.
    cudnn = f"bf16 probe {len(IN_FP32) + IN_HALF.index(whole_lstm)}: {torch.float16}"
    if needs_loss_scale("bf16", nn.LSTM(4, 4), torch.device(rig.device)):
        differences = [difference for difference in differences if difference != cudnn]
    return not differences, ", ".join(differences) or f"{len(IN_FP32 + IN_HALF)} probes agree"


def rehearsed_verdicts(rig: Rig):
    def verdict(fault: str, x: torch.Tensor, device: str) -> tuple:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), FAULTS[fault](), nn.Linear(16, 1)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        stepper = Stepper(
            model, optimizer, lambda m, x: m(x).square().mean(), "fp16", loss_scale=2**30
        )
        report = stepper.step(x)
        return report.applied, [event.kind for event in report.events], stepper.pinned

    x = torch.randn(8, 8)
    cases = {fault: (fault, x) for fault in FAULTS} | {"data": ("none", x / 0)}
    wrong = [n for n, c in cases.items() if verdict(*c, "cpu") != verdict(*c, rig.device)]
    return not wrong, f"differ: {', '.join(wrong)}" if wrong else f"{len(cases)} faults agree"


def conformer_equals_the_cpus(rig: Rig):
    batch, gradients = random_batch(3), []
    for device in ("cpu", rig.device):
        with without_dropout(model := conformer(SMALL, device)[0]):
            gradients.append(gradient(model, ctc_loss, batch))
    error = relative_error(*gradients)
    return error < 1e-4, f"gradient error {error:.1e}"


def phases_are_timed_on_the_device(rig: Rig):
    device = rig.place
    timer, x = (
        PhaseTimer(device),
        torch.randn((4096 if rig.is_gpu else 256,) * 2).to(device),
    )
    torch.mm(x, x)
    hardware.synchronize(device)
    start = time.perf_counter()
    with timer.device("forward"):
        for _ in range(50):
            torch.mm(x, x)
    share = timer.collect()["forward"] / (time.perf_counter() - start)
    return 0.9 < share < 1.05, f"{share:.0%} of the wall time"


def auto_precision_and_speed(rig: Rig):
    batch, device = _batch(rig), rig.place
    steppers = {
        name: Stepper(*_model(rig), ctc_loss, name, clip_norm=2.0)
        for name in ("auto", *precision_trial.candidates(device))
    }
    times = in_turn({n: partial(s.step, batch) for n, s in steppers.items()}, 10, rig.device)
    speeds = {n: sum(batch["lengths"]) / 100 / statistics.median(t) for n, t in times.items()}
    chosen, listed = (
        steppers["auto"].precision,
        ", ".join(f"{n} {s:.0f}" for n, s in speeds.items()),
    )
    return speeds[chosen] > 0.85 * max(speeds.values()), f"chose {chosen}; audio s/s: {listed}"


def engine_adds_under_3_percent(rig: Rig):
    batch = _batch(rig)
    batch |= {name: batch[name].to(rig.device) for name in ("features", "labels")}
    model, optimizer = _model(rig)
    stepper = Stepper(*_model(rig), ctc_loss, "fp32", clip_norm=2.0)

    def bare() -> None:
        with Numerics().kernels(model, rig.place):
            bare_step(model, optimizer, batch)

    times = in_turn({"bare": bare, "ours": partial(stepper.step, batch)}, 40, rig.device)
    added = ratios(times["ours"], times["bare"])
    return statistics.median(added) < 1.03, f"step / bare loop's {spread(added, '.3f')}"


def deterministic_resume(rig: Rig):
    clips = [random_batch(1) for _ in range(12)]

    def collate(items: list) -> dict:
        joined = {k: torch.cat([item[k] for item in items]) for k in ("features", "labels")}
        return joined | {"lengths": [item["lengths"][0] for item in items]}

    def train(name: str, steps: int) -> dict:
        model, optimizer = conformer(SMALL, rig.device)
        options = {"run_dir": rig.folder / name, "deterministic": True, "seed": 0}
        with Stepper(model, optimizer, ctc_loss, "fp16", **options) as stepper:
            data = Examples(clips, [2.7] * len(clips), collate)
            for batches in stepper.batches(data, batch_seconds=8, steps=steps, workers=2):
                stepper.step(*batches)
        return model.state_dict()

    train("resumed", 3)
    resumed, whole = train("resumed", 7), train("whole", 7)
    differing = sum(not torch.equal(resumed[key], whole[key]) for key in whole)
    return not differing, f"{differing} of {len(whole)} tensors differ"


def out_of_memory_splits_the_step(rig: Rig):
    model, _ = _model(rig)
    twin, batch = copy.deepcopy(model), _batch(rig)
    runner = Runner(twin, torch.optim.SGD(twin.parameters()), ctc_loss)
    with runner.transaction(0), without_dropout(twin):
        attempt = runner.attempt([MicroBatch(batch, (0,))], PassConfig(), measure_memory=True)
        wanted = runner.mean_gradient(attempt)
    if rig.is_gpu:
        torch.cuda.empty_cache()
    try:
        optimizer, limit = torch.optim.SGD(model.parameters()), int(0.6 * attempt.peak_bytes)
        with without_dropout(model):
            report = Stepper(model, optimizer, ctc_loss, "fp32", memory_limit=limit).step(batch)
    finally:
        if rig.is_gpu:
            torch.cuda.set_per_process_memory_fraction(1.0)
    error = relative_error([p.grad for p in model.parameters()], wanted)
    split = [event.kind for event in report.events] == ["memory"]
    return split and error < 1e-3, f"gradient error {error:.1e} against the whole batch's"


def _train_by_command(rig: Rig, devices: int):
    command = [sys.executable, "-m", "halfstep", "train", "conformer", "--preset=tiny"]
    command += [make_corpus(rig.folder / "tones", 40), f"--out={rig.folder}/{devices}"]
    command += [f"--device={rig.device}", f"--devices={devices}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    if done.returncode:
        return False, done.stderr.strip().splitlines()[-1]
    wer = float(done.stdout.split()[1].rstrip("%"))
    return wer < 30, f"WER {wer:.1f}% on held-out tones"


def the_command_learns(rig: Rig):
    return _train_by_command(rig, 1)


def two_gpus_learn(rig: Rig):
    if torch.cuda.device_count() < 2:
        raise Skipped("needs two GPUs")
    return _train_by_command(rig, 2)


CHECKS = [
    rehearsed_dtypes,
    rehearsed_verdicts,
    conformer_equals_the_cpus,
    phases_are_timed_on_the_device,
    auto_precision_and_speed,
    engine_adds_under_3_percent,
    deterministic_resume,
    out_of_memory_splits_the_step,
    the_command_learns,
    two_gpus_learn,
]
