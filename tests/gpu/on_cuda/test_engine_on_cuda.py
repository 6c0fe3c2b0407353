"""The engine on a GPU: a CPU's rehearsal predicts it, and it recovers, resumes and learns."""

import copy
import re
import subprocess
import sys

import pytest
import torch
from gpu_rig import SMALL_CONFORMER, fp32_gradient
from jobs import make_corpus
from probes import FAULTS, FP32_PROBES, HALF_PROBES, whole_lstm
from torch import nn
from workloads import AN4_CLIP_SECONDS, conformer_and_optimizer, conformer_batch, ctc_loss

from halfstep import Examples, Stepper
from halfstep.engine.autotune.gradient_check import mean_gradient_on_host
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.precision.formats import HALF_DTYPES, Numerics, needs_loss_scale

CPU = torch.device("cpu")
PROBES = [*FP32_PROBES, *HALF_PROBES]


def probe_dtypes(precision, device):
    """Return the dtype of each probe's result under autocast."""
    numerics = Numerics(precision)
    x = torch.rand(4, 4).to(device, HALF_DTYPES[precision])
    with numerics.kernels(nn.Identity(), device), numerics.forward(device):
        return [probe(x).dtype for probe in PROBES]


def test_rehearsed_dtypes_are_the_devices(rig, record_finding):
    # cuDNN's recurrent layers stay in fp16 under bf16, which is safe only with a loss scale.
    allowed = []
    if needs_loss_scale("bf16", nn.LSTM(4, 4), rig.device):
        allowed.append(("bf16", whole_lstm, torch.float16))

    differences = []
    for precision in HALF_DTYPES:
        rehearsed = probe_dtypes(precision, CPU)
        real = probe_dtypes(precision, rig.device)
        for number, probe in enumerate(PROBES):
            is_allowed = (precision, probe, real[number]) in allowed
            if real[number] != rehearsed[number] and not is_allowed:
                differences.append(f"{precision} probe {number}: {real[number]}")

    record_finding(", ".join(differences) or f"{len(PROBES)} probes agree")
    assert not differences


def response_to(fault, batch, device):
    """Take an fp16 step with a planted fault, and return what the engine did about it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), FAULTS[fault](), nn.Linear(16, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    stepper = Stepper(
        model, optimizer, lambda model, x: model(x).square().mean(), "fp16", loss_scale=2**30
    )
    report = stepper.step(batch)
    return {
        "applied": report.applied,
        "events": [event.kind for event in report.events],
        "pinned": stepper.pinned,
    }


def test_rehearsed_verdicts_on_faults_are_the_devices(rig, record_finding):
    good_batch = torch.randn(8, 8)
    cases = {fault: (fault, good_batch) for fault in FAULTS}
    cases["data"] = ("none", good_batch / 0)

    rehearsed = {name: response_to(*case, CPU) for name, case in cases.items()}
    real = {name: response_to(*case, rig.device) for name, case in cases.items()}

    differing = ", ".join(name for name in cases if real[name] != rehearsed[name])
    record_finding(f"differ: {differing}" if differing else f"{len(cases)} faults agree")
    assert real == rehearsed


def test_conformer_equals_the_cpus(rig, record_finding):
    batch = conformer_batch(clips=3)

    def gradient_on(device_type):
        model, _ = conformer_and_optimizer(SMALL_CONFORMER, device_type)
        with without_dropout(model):
            return fp32_gradient(model, ctc_loss, batch)

    error = relative_error(gradient_on("cpu"), gradient_on(rig.device_type))
    record_finding(f"gradient error {error:.1e}")
    assert error < 1e-4


def join_clips(clips):
    """Collate batches of one clip each."""
    return {
        "features": torch.cat([clip["features"] for clip in clips]),
        "labels": torch.cat([clip["labels"] for clip in clips]),
        "lengths": [clip["lengths"][0] for clip in clips],
    }


def test_deterministic_resume_changes_no_bit(rig, record_finding):
    clips = [conformer_batch(clips=1) for _ in range(12)]

    def train(run_name, steps):
        model, optimizer = conformer_and_optimizer(SMALL_CONFORMER, rig.device_type)
        run_dir = rig.folder / run_name
        with Stepper(
            model, optimizer, ctc_loss, "fp16", run_dir=run_dir, deterministic=True, seed=0
        ) as stepper:
            data = Examples(clips, [AN4_CLIP_SECONDS] * len(clips), join_clips)
            for micro_batches in stepper.batches(data, batch_seconds=8, steps=steps, workers=2):
                stepper.step(*micro_batches)
        return model.state_dict()

    train("resumed", steps=3)
    resumed = train("resumed", steps=7)
    uninterrupted = train("uninterrupted", steps=7)

    differing = [key for key, tensor in uninterrupted.items() if not tensor.equal(resumed[key])]
    record_finding(f"{len(differing)} of {len(uninterrupted)} tensors differ")
    assert not differing


def test_out_of_memory_splits_the_step(rig, record_finding):
    model, _ = rig.conformer()
    unlimited = copy.deepcopy(model)
    batch = rig.conformer_batch()
    runner = Runner(unlimited, torch.optim.SGD(unlimited.parameters()), ctc_loss)
    with runner.transaction(0), without_dropout(unlimited):
        attempt = runner.attempt([MicroBatch(batch, (0,))], PassConfig(), measure_memory=True)
        whole_gradient = mean_gradient_on_host(runner, attempt)

    if rig.is_gpu:
        torch.cuda.empty_cache()
    optimizer = torch.optim.SGD(model.parameters())
    limit = int(0.6 * attempt.peak_bytes)
    gradient = []

    def keep_gradient():
        gradient.extend(parameter.grad for parameter in model.parameters())

    try:
        with without_dropout(model):
            stepper = Stepper(
                model, optimizer, ctc_loss, "fp32", memory_limit=limit, before_update=keep_gradient
            )
            report = stepper.step(batch)
    finally:
        if rig.is_gpu:
            torch.cuda.set_per_process_memory_fraction(1.0)

    error = relative_error(gradient, whole_gradient)
    record_finding(f"gradient error {error:.1e} against the whole batch's")
    assert [event.kind for event in report.events] == ["memory"]
    assert error < 1e-3


def wer_after_training(rig, devices):
    """Train a tiny Conformer on tones with the command, and return its word error rate in %."""
    corpus = make_corpus(rig.folder / "tones", 40)
    command = [sys.executable, "-m", "halfstep", "train", "conformer", corpus, "--preset=tiny"]
    command += [
        f"--out={rig.folder / 'run'}",
        f"--device={rig.device_type}",
        f"--devices={devices}",
    ]
    process = subprocess.run(command, capture_output=True, text=True, timeout=150)
    if process.returncode != 0:
        print(process.stderr)
        pytest.fail(process.stderr.strip().splitlines()[-1])
    return float(re.search(r"^WER ([\d.]+)%", process.stdout, re.MULTILINE)[1])


def test_the_command_learns(rig, record_finding):
    wer = wer_after_training(rig, devices=1)
    record_finding(f"WER {wer:.1f}% on held-out tones")
    assert wer < 30


def test_two_gpus_learn(rig, record_finding):
    if not rig.is_gpu or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    wer = wer_after_training(rig, devices=2)
    record_finding(f"WER {wer:.1f}% on held-out tones")
    assert wer < 30
