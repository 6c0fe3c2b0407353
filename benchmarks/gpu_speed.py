"""The speed targets: against peers, and half precision against fp32."""

import importlib.util
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch
from against_peers import ENTRIES, fine_tuning
from common import in_turn
from gpu_rig import Rig, Skipped, stepper_of
from race import Track, race
from synthesis import first_tacotron, sentences

from halfstep.precision.formats import HALF, has_hardware
from halfstep.recipes.tacotron.presets import SV2TTS
from halfstep.report.analysis.thresholds import MIN_SPEEDUP

TARGETS = {"tacotron2": 3, "conformer": 1.5, "wav2vec2": 1.5, "wavernn": 1.3}
"""On an H100, over the fastest peer at its fastest precision."""

_SIZES = {"tacotron2": (48, 1), "conformer": (64, 4), "wav2vec2": (16, 8), "wavernn": (32, 8)}
"""Clips in a batch, and batches in an epoch."""


def half_is_no_slower(rig: Rig, name: str):
    """The faster half precision, with 3% for the noise of a timing. Each has its own fast paths."""
    steppers, jobs = {}, {}
    for precision in ("fp32", *(p for p in HALF if not rig.is_gpu or has_hardware(p, rig.place))):
        recipe, batches = rig.recipe(name.removeprefix("sv2tts-"))
        if name.startswith("sv2tts-") and rig.is_gpu:
            model, batches = (
                first_tacotron(SV2TTS).cuda(),
                [sentences(32, 500, 100, SV2TTS.speaker)],
            )
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            recipe = replace(recipe, model=model, optimizer=optimizer)
        steppers[precision] = stepper_of(recipe, precision)
        jobs[precision] = partial(steppers[precision].step, *batches)
    rounds = 9 if rig.is_gpu else 1
    times = {p: statistics.median(t) for p, t in in_turn(jobs, rounds, rig.device).items()}
    best = min(times.keys() - {"fp32"}, key=times.get)
    listed = ", ".join(f"{p} {1000 * t:.0f} ms" for p, t in times.items())
    taken = ", ".join(steppers[best]._run.state.paths or ["no fast path"])
    trained = all(stepper.steps == rounds + 1 for stepper in steppers.values())
    is_half = steppers[best].precision == best
    passed = trained and is_half and times[best] < MIN_SPEEDUP * times["fp32"]
    trouble = "" if trained and is_half else "; batches were skipped, or run in fp32"
    return passed, f"{listed}; {best} with {taken}{trouble}"


def beats_its_peers(rig: Rig, name: str):
    rig.needs_a_gpu()
    if name == "wav2vec2":
        entry, peers = fine_tuning(name, rig.pretrained(name), 1), ["Trainer"]
    else:
        entry = ENTRIES[name]
        peers = [p for p in entry.peers if "/" not in p and importlib.util.find_spec(p)]
        if not peers:
            raise Skipped(f"needs {entry.peers[0]}")
    clips, batches = _SIZES[name]
    entry = replace(entry, precisions=("auto",), peers=peers, clips=clips, batches=batches)
    track = Track(rig.corpus(), rig.device, 5, defaultdict(lambda: sys.executable))
    _, speeds, facts = race(entry, track)
    ratio = speeds["halfstep"] / max(speeds[peer] for peer in peers)
    listed = ", ".join(f"{k} {v:.1f} in {facts[k]['precision']}" for k, v in speeds.items())
    target = TARGETS[name]
    return ratio >= target, f"{ratio:.2f} times, for a target of {target}; audio s/s: {listed}"
