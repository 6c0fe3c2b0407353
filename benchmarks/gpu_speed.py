"""``make gpu-check``'s timed checks beside the races. They rest on a clock, so are not tests."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from gpu_rig import TINY_LR_FACTOR, Rig
from timing import median_and_range, medians, ratios, time_in_turn
from workloads import (
    BANDS,
    CONFORMER_CLIP_NORM,
    FRAMES_PER_SECOND,
    bare_step,
    ctc_loss,
    recipe_stepper,
    tacotron1,
    tacotron_batch,
)

from halfstep import Recipe, Stepper
from halfstep.engine.autotune import precision_trial
from halfstep.models.wavernn import generation
from halfstep.models.wavernn.model import WaveRnn, WaveRnnConfig
from halfstep.precision.formats import HALF_DTYPES, Numerics, has_hardware
from halfstep.recipes.tacotron.presets import SV2TTS
from halfstep.report.analysis.thresholds import MIN_SPEEDUP
from halfstep.runtime.checked import CheckedFastPath
from halfstep.runtime.cuda import graphs
from halfstep.runtime.system import hardware
from halfstep.runtime.timers import PhaseTimer


class Verdict(NamedTuple):
    """Whether a check met its target, and what it measured."""

    passed: bool
    finding: str


class Skipped(Exception):
    """A check cannot run on this machine. The message says what it needs."""


def phases_are_timed_on_the_device(rig: Rig) -> Verdict:
    """Check that a phase's time is that of the device's work, and not that of queueing it."""
    size = 4096 if rig.is_gpu else 256
    timer = PhaseTimer(rig.device)
    x = torch.randn(size, size).to(rig.device)
    torch.mm(x, x)
    hardware.synchronize(rig.device)
    start = time.perf_counter()
    with timer.device("forward"):
        for _ in range(50):
            torch.mm(x, x)
    phase_seconds = timer.collect()["forward"]
    share = phase_seconds / (time.perf_counter() - start)
    return Verdict(0.9 < share < 1.05, f"{share:.0%} of the wall time")


def auto_precision_and_speed(rig: Rig) -> Verdict:
    """Check that ``auto`` chooses a precision within 15% of the fastest, for the Conformer."""
    batch = rig.conformer_batch()
    steppers = {
        precision: Stepper(*rig.conformer(), ctc_loss, precision, clip_norm=CONFORMER_CLIP_NORM)
        for precision in ("auto", *precision_trial.candidates(rig.device))
    }
    jobs = {precision: partial(stepper.step, batch) for precision, stepper in steppers.items()}
    seconds = medians(time_in_turn(jobs, rounds=10, device=rig.device_type))

    audio_seconds = sum(batch["lengths"]) / FRAMES_PER_SECOND
    speeds = {precision: audio_seconds / elapsed for precision, elapsed in seconds.items()}
    chosen = steppers["auto"].precision
    passed = speeds[chosen] > 0.85 * max(speeds.values())
    listed = ", ".join(f"{precision} {speed:.0f}" for precision, speed in speeds.items())
    return Verdict(passed, f"chose {chosen}; audio s/s: {listed}")


def engine_adds_under_3_percent(rig: Rig) -> Verdict:
    """Time a Conformer's step against a bare PyTorch loop's, both in fp32."""
    batch = rig.conformer_batch()
    for name in ("features", "labels"):
        batch[name] = batch[name].to(rig.device_type)
    model, optimizer = rig.conformer()
    stepper = Stepper(*rig.conformer(), ctc_loss, "fp32", clip_norm=CONFORMER_CLIP_NORM)

    def bare() -> None:
        with Numerics().kernels(model, rig.device):
            bare_step(model, optimizer, batch)

    jobs = {"bare": bare, "halfstep": partial(stepper.step, batch)}
    seconds = time_in_turn(jobs, rounds=40, device=rig.device_type)
    slowdowns = ratios(seconds["halfstep"], seconds["bare"])
    passed = statistics.median(slowdowns) < 1.03
    return Verdict(passed, f"step / bare loop's {median_and_range(slowdowns, '.3f')}")


def generation_takes_its_graphs(rig: Rig) -> Verdict:
    """Check that WaveRNN keeps its CUDA graphs, which it does if they agree and are faster."""
    if not rig.is_gpu:
        raise Skipped("needs a GPU")
    model = WaveRnn(WaveRnnConfig(), BANDS).to(rig.device).eval()
    mels = torch.rand(160, BANDS).to(rig.device)
    without_graphs = copy.deepcopy(model)
    generation._checks[without_graphs] = CheckedFastPath(graphs.GRAPHS, tolerance=0, is_on=False)

    def job(vocoder: WaveRnn) -> Callable[[], object]:
        generate = partial(generation.generate, target=2200, overlap=550)
        return partial(generate, vocoder, mels, generator=torch.Generator())

    jobs = {"graphs": job(model), "the loop": job(without_graphs)}
    seconds = medians(time_in_turn(jobs, rounds=3, device=rig.device_type))
    listed = ", ".join(f"{name} {elapsed:.2f} s" for name, elapsed in seconds.items())
    return Verdict(bool(generation._checks[model].is_on), f"2 s of audio: {listed}")


def sv2tts_is_no_slower_in_half(rig: Rig) -> Verdict:
    """Time a step of SV2TTS's Tacotron in the faster of bf16 and fp16 against fp32.

    Each precision has its own fast paths. 3% is allowed for the noise of a timing.
    """
    halves = [half for half in HALF_DTYPES if not rig.is_gpu or has_hardware(half, rig.device)]
    steppers = {}
    jobs = {}
    for precision in ("fp32", *halves):
        recipe, micro_batches = _sv2tts_workload(rig)
        steppers[precision] = recipe_stepper(recipe, precision, TINY_LR_FACTOR)
        jobs[precision] = partial(steppers[precision].step, *micro_batches)
    rounds = 9 if rig.is_gpu else 1
    seconds = medians(time_in_turn(jobs, rounds, rig.device_type))

    best = min(halves, key=seconds.get)
    listed = ", ".join(f"{key} {1000 * elapsed:.0f} ms" for key, elapsed in seconds.items())
    fast_paths = ", ".join(steppers[best]._run.state.paths or ["no fast path"])
    finding = f"{listed}; {best} with {fast_paths}"

    all_steps_applied = all(stepper.steps == rounds + 1 for stepper in steppers.values())
    if not all_steps_applied or steppers[best].precision != best:
        return Verdict(False, f"{finding}; batches were skipped, or run in fp32")
    return Verdict(seconds[best] < MIN_SPEEDUP * seconds["fp32"], finding)


def _sv2tts_workload(rig: Rig) -> tuple[Recipe, tuple]:
    """Return a recipe and a step's micro-batches. On a CPU it is the tiny ``tacotron``."""
    recipe = rig.recipe("tacotron")
    if not rig.is_gpu:
        return recipe, rig.longest_clips("tacotron", recipe)
    model = tacotron1(SV2TTS).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = tacotron_batch(clips=32, frames=500, symbols=100, speaker_width=SV2TTS.speaker)
    return replace(recipe, model=model, optimizer=optimizer), (batch,)


BENCHMARKS: dict[str, Callable[[Rig], Verdict]] = {
    "engine_phases_are_timed_on_the_device": phases_are_timed_on_the_device,
    "engine_auto_precision_and_speed": auto_precision_and_speed,
    "engine_engine_adds_under_3_percent": engine_adds_under_3_percent,
    "paths_generation_takes_its_graphs": generation_takes_its_graphs,
    "half_sv2tts-tacotron": sv2tts_is_no_slower_in_half,
}
"""By the names that ``--only`` searches: the part, an underscore, and the check."""
