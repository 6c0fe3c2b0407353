"""``make gpu-check``: every check and benchmark that needs CUDA, offline, as one table.

It needs halfstep's dependencies. A race is skipped without its peer's package. ``--device cpu``
runs the script's own logic at a tiny size, and ``--only WORD`` the checks with that in their names.
"""

import argparse
import copy
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from against_peers import ENTRIES, fine_tuning
from common import BASE, bare_step, conformer, ctc_loss, in_turn, random_batch, ratios, spread
from jobs import make_corpus
from probes import FAULTS, IN_FP32, IN_HALF, whole_lstm
from race import Track, race
from synthesis import VARIANTS, first_tacotron, sentences, stepping
from torch import nn

from halfstep import Examples, Stepper
from halfstep.engine import trial
from halfstep.engine.pieces import Piece
from halfstep.engine.runner import Choices, Runner
from halfstep.models.conformer import ConformerShape
from halfstep.models.tacotron.tacotron2 import Tacotron2
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.precision.formats import HALF, Numerics, needs_loss_scale
from halfstep.recipes.tacotron import recipe as tacotron
from halfstep.recipes.tacotron.presets import PRESETS
from halfstep.runtime import hardware
from halfstep.runtime.console import table
from halfstep.runtime.timers import PhaseTimer

SMALL = ConformerShape(front_channels=8, width=32, layers=2, hidden=64, kernel=7)


class Skipped(Exception):
    pass


class Checks:
    """Each ``check_`` method gives whether it passed, and what it found."""

    def __init__(self, device: str, folder: Path) -> None:
        self.device, self.folder = device, folder
        self.shape, self.clips, self.seconds = (BASE, 48, 10) if device == "cuda" else (SMALL, 8, 2)

    def check_rehearsed_dtypes(self):
        def dtypes(precision: str, device: torch.device) -> list:
            numerics, x = Numerics(precision), torch.rand(4, 4).to(device, HALF[precision])
            with numerics.kernels(nn.Identity(), device), numerics.forward(device):
                return [probe(x).dtype for probe in (*IN_FP32, *IN_HALF)]

        differences = [
            f"{precision} probe {number}: {real}"
            for precision in HALF
            for number, (rehearsed, real) in enumerate(
                zip(
                    *(dtypes(precision, torch.device(d)) for d in ("cpu", self.device)), strict=True
                )
            )
            if rehearsed != real
        ]
        # cuDNN's recurrent layers stay in fp16 under bf16, which is safe only with a loss scale.
        cudnn = f"bf16 probe {len(IN_FP32) + IN_HALF.index(whole_lstm)}: {torch.float16}"
        if needs_loss_scale("bf16", nn.LSTM(4, 4), torch.device(self.device)):
            differences = [difference for difference in differences if difference != cudnn]
        return not differences, ", ".join(differences) or f"{len(IN_FP32 + IN_HALF)} probes agree"

    def check_rehearsed_verdicts(self):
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
        wrong = [n for n, c in cases.items() if verdict(*c, "cpu") != verdict(*c, self.device)]
        return not wrong, f"differ: {', '.join(wrong)}" if wrong else f"{len(cases)} faults agree"

    def check_conformer_equals_the_cpus(self):
        batch, gradients = random_batch(3), []
        for device in ("cpu", self.device):
            runner = Runner(*conformer(SMALL, device), ctc_loss)
            with runner.transaction(0), without_dropout(runner.model):
                attempt = runner.attempt([Piece(batch, (0,))], Choices())
                gradients.append([gradient.cpu() for gradient in runner.mean_gradient(attempt)])
        error = relative_error(*gradients)
        return error < 1e-4, f"gradient error {error:.1e}"

    def check_phases_are_timed_on_the_device(self):
        device = hardware.pick_device(self.device)
        timer, x = (
            PhaseTimer(device),
            torch.randn((4096 if self.device == "cuda" else 256,) * 2).to(device),
        )
        torch.mm(x, x)
        hardware.synchronize(device)
        start = time.perf_counter()
        with timer.device("forward"):
            for _ in range(50):
                torch.mm(x, x)
        share = timer.collect()["forward"] / (time.perf_counter() - start)
        return 0.9 < share < 1.05, f"{share:.0%} of the wall time"

    def check_auto_precision_and_speed(self):
        batch, device = random_batch(self.clips, self.seconds), hardware.pick_device(self.device)
        steppers = {
            name: Stepper(*conformer(self.shape, self.device), ctc_loss, name, clip_norm=2.0)
            for name in ("auto", *trial.candidates(device))
        }
        times = in_turn({n: partial(s.step, batch) for n, s in steppers.items()}, 10, self.device)
        speeds = {n: self.clips * self.seconds / statistics.median(t) for n, t in times.items()}
        chosen, listed = (
            steppers["auto"].precision,
            ", ".join(f"{n} {s:.0f}" for n, s in speeds.items()),
        )
        return speeds[chosen] > 0.85 * max(speeds.values()), f"chose {chosen}; audio s/s: {listed}"

    def check_engine_adds_under_3_percent(self):
        batch = random_batch(self.clips, self.seconds)
        batch |= {name: batch[name].to(self.device) for name in ("features", "labels")}
        model, optimizer = conformer(self.shape, self.device)
        stepper = Stepper(*conformer(self.shape, self.device), ctc_loss, "fp32", clip_norm=2.0)

        def bare() -> None:
            with Numerics().kernels(model, hardware.pick_device(self.device)):
                bare_step(model, optimizer, batch)

        times = in_turn({"bare": bare, "ours": partial(stepper.step, batch)}, 40, self.device)
        added = ratios(times["ours"], times["bare"])
        return statistics.median(added) < 1.03, f"step / bare loop's {spread(added, '.3f')}"

    def check_deterministic_resume(self):
        clips = [random_batch(1) for _ in range(12)]

        def collate(items: list) -> dict:
            joined = {k: torch.cat([item[k] for item in items]) for k in ("features", "labels")}
            return joined | {"lengths": [item["lengths"][0] for item in items]}

        def train(name: str, steps: int) -> dict:
            model, optimizer = conformer(SMALL, self.device)
            options = {"run_dir": self.folder / name, "deterministic": True, "seed": 0}
            with Stepper(model, optimizer, ctc_loss, "fp16", **options) as stepper:
                data = Examples(clips, [2.7] * len(clips), collate)
                for batches in stepper.batches(data, batch_seconds=8, steps=steps, workers=2):
                    stepper.step(*batches)
            return model.state_dict()

        train("resumed", 3)
        resumed, whole = train("resumed", 7), train("whole", 7)
        differing = sum(not torch.equal(resumed[key], whole[key]) for key in whole)
        return not differing, f"{differing} of {len(whole)} tensors differ"

    def check_out_of_memory_splits_the_step(self):
        model, _ = conformer(self.shape, self.device)
        twin, batch = copy.deepcopy(model), random_batch(self.clips, self.seconds)
        runner = Runner(twin, torch.optim.SGD(twin.parameters()), ctc_loss)
        with runner.transaction(0), without_dropout(twin):
            attempt = runner.attempt([Piece(batch, (0,))], Choices(), measure_memory=True)
            wanted = runner.mean_gradient(attempt)
        if self.device == "cuda":
            torch.cuda.empty_cache()
        try:
            optimizer, limit = torch.optim.SGD(model.parameters()), int(0.6 * attempt.peak_bytes)
            with without_dropout(model):
                report = Stepper(model, optimizer, ctc_loss, "fp32", memory_limit=limit).step(batch)
        finally:
            if self.device == "cuda":
                torch.cuda.set_per_process_memory_fraction(1.0)
        error = relative_error([p.grad for p in model.parameters()], wanted)
        split = [event.kind for event in report.events] == ["memory"]
        return split and error < 1e-3, f"gradient error {error:.1e} against the whole batch's"

    def _train_by_command(self, devices: int):
        command = [sys.executable, "-m", "halfstep", "train", "conformer", "--preset=tiny"]
        command += [make_corpus(self.folder / "tones", 40), f"--out={self.folder}/{devices}"]
        command += [f"--device={self.device}", f"--devices={devices}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=150)
        if done.returncode:
            return False, done.stderr.strip().splitlines()[-1]
        wer = float(done.stdout.split()[1].rstrip("%"))
        return wer < 30, f"WER {wer:.1f}% on held-out tones"

    def check_fast_paths_equal_their_twins_on_the_cpu(self):
        sizes = {name: PRESETS[name]["small"].shape for name in PRESETS}
        cases = {
            "tacotron2": (Tacotron2(sizes["tacotron2"], 66, 80), tacotron.loss, sentences(3, 40)),
            "tacotron": (first_tacotron(sizes["tacotron"]), tacotron.loss, sentences(3, 40)),
        }
        errors = {}
        for name, (model, loss, batch) in cases.items():
            gradients = []
            for device, model.plain in (("cpu", True), (self.device, False)):
                runner = Runner(model.to(device), torch.optim.SGD(model.parameters()), loss)
                with runner.transaction(0), without_dropout(model):
                    attempt = runner.attempt([Piece(batch, (0,))], Choices())
                    gradients.append([g.cpu() for g in runner.mean_gradient(attempt)])
            errors[name] = relative_error(*gradients)
        listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        return max(errors.values()) < 1e-3, f"gradient errors: {listed}"

    def _needs_a_gpu(self) -> None:
        if self.device != "cuda":
            raise Skipped("needs a GPU")

    def check_half_precision_is_no_slower_in_tacotron(self):
        self._needs_a_gpu()
        findings, slowest = [], 0.0
        for name, shape in VARIANTS.items():
            batch, precisions = sentences(32, 500, 100, shape.speaker), ("fp32", "bf16", "fp16")
            jobs = {p: stepping(first_tacotron(shape), p, batch, "cuda") for p in precisions}
            times = {p: statistics.median(t) for p, t in in_turn(jobs, 3, "cuda").items()}
            slowest = max(slowest, min(times["bf16"], times["fp16"]) / times["fp32"])
            findings.append(
                f"{name} " + ", ".join(f"{p} {1000 * t:.0f} ms" for p, t in times.items())
            )
        return slowest < 1.03, "; ".join(findings)

    def _race(self, name: str, target: float, **changes):
        self._needs_a_gpu()
        if name != "wav2vec2" and not importlib.util.find_spec("torchaudio"):
            raise Skipped("needs torchaudio")
        if not (corpus := self.folder / "long/list.csv").exists():
            make_corpus(corpus.parent, 300, most_words=32)
        entry = replace(ENTRIES[name], precisions=("auto",), **changes)
        _, speeds, facts = race(
            entry, Track(corpus, "cuda", 3, defaultdict(lambda: sys.executable))
        )
        ratio = speeds["halfstep"] / max(speeds[peer] for peer in entry.peers)
        listed = ", ".join(f"{k} {v:.0f} in {facts[k]['precision']}" for k, v in speeds.items())
        return ratio >= target, f"{ratio:.2f} times, for a target of {target}; audio s/s: {listed}"

    def check_conformer_beats_its_peers(self):
        peers = ["torchaudio", *["speechbrain"] * bool(importlib.util.find_spec("speechbrain"))]
        return self._race("conformer", 1.5, clips=64, batches=4, peers=peers)

    def check_wav2vec2_beats_the_trainer(self):
        self._needs_a_gpu()
        import transformers

        folder = self.folder / "wav2vec2"  # of the base size, with random weights
        transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config()).save_pretrained(folder)
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
        entry = fine_tuning("wav2vec2", folder, 16)
        changes = {"facts": entry.facts, "options": entry.options, "peers": ["Trainer"]}
        return self._race("wav2vec2", 1.5, clips=16, batches=8, **changes)

    def check_tacotron2_beats_torchaudio(self):
        return self._race("tacotron2", 3, clips=48, batches=1, peers=["torchaudio"])

    def check_wavernn_beats_torchaudio(self):
        return self._race("wavernn", 1.3, batches=8)

    def check_the_command_learns(self):
        return self._train_by_command(1)

    def check_two_gpus_learn(self):
        if torch.cuda.device_count() < 2:
            raise Skipped("needs two GPUs")
        return self._train_by_command(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", nargs="+", default=[""])
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU, so nothing was checked.")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # before cuBLAS first runs
    rows = [("check", "result", "finding")]
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(device, Path(folder))
        names = [name for name in vars(Checks) if name.startswith("check_")]
        for name in (name for name in names if any(word in name for word in arguments.only)):
            try:
                passed, finding = getattr(checks, name)()
                result = "pass" if passed else "FAIL"
            except Skipped as reason:
                result, finding = "skipped", str(reason)
            except ModuleNotFoundError as error:
                result, finding = "skipped", f"needs {error.name}"
            except Exception as error:
                traceback.print_exc()
                result, finding = "ERROR", repr(error)[:100]
            rows.append((name.removeprefix("check_").replace("_", " "), result, finding))
            print(*rows[-1], sep=": ", file=sys.stderr, flush=True)
    print(", ".join(f"{k} {v}" for k, v in hardware.describe(torch.device(device)).items()))
    print(table(rows))
    sys.exit(any(result.isupper() for _, result, _ in rows))


if __name__ == "__main__":
    main()
