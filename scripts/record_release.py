"""Record what this release computes and offers, for the tests in tests/regression.

    python scripts/record_release.py NEW_FOLDER

It writes loss curves, an unfinished run of each recipe with a saved bad batch, and the flags and
signatures of the public surface. A folder that tests read is never written again.
"""

import dataclasses
import json
import os
import re
import shutil
import sys
import tempfile
import time
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch

from halfstep import Stepper

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/regression"))

import recorded
from recorded import CASES, CURVE_STEPS, LAST_STEP, SAVED_STEP

_MELS = ("--preset", "--features", "--sample-rate", "--hop", "--bands")
_SYNTHESIS = (*_MELS, "--language", "--phonemes", "--no-guided-attention")
OWN_FLAGS = {
    "conformer": ("--preset", "--units"),
    "conformer-mmi": ("--preset", "--lexicon"),
    "wav2vec2": ("--lora", "--lora-rank"),
    "whisper": ("--lora", "--lora-rank", "--language", "--task", "--whole-window"),
    "tacotron2": _SYNTHESIS,
    "tacotron": (*_SYNTHESIS, "--reduction", "--encoder"),
    "wavernn": (*_MELS, "--mode", "--upsampling"),
    "speaker-encoder": ("--preset",),
}
"""Of the flags that only some recipes take, those that each does."""
STUDIED = ("conformer", "conformer-mmi", "wav2vec2", "whisper")
NOT_NEEDED = ("report.html", "summary.json", "tensorboard", "samples", "best", ".lock")
real_step = Stepper.step


class Killed(BaseException):
    """Ends a run without a save, as a kill does."""


def spoil(batch):
    """Put NaN in the last example's input."""
    values = (getattr(batch, field.name) for field in dataclasses.fields(batch))
    inputs = next(x for x in values if torch.is_tensor(x) and x.is_floating_point())
    inputs[-1] = torch.nan


@contextmanager
def killed_after(step, bad_batch=False):
    """Let a run save at that step, and kill it in the next, or after a bad batch there."""

    def step_or_die(stepper, *batches):
        if stepper.steps < step:
            return real_step(stepper, *batches)
        if bad_batch:
            spoil(batches[0])
            real_step(stepper, *batches)
        raise Killed

    with mock.patch.object(Stepper, "step", step_or_die), suppress(Killed):
        yield


@contextmanager
def augmenting_in_the_batch():
    """As on a GPU, where a Conformer's batch carries its augmentation along."""
    real_batches = Stepper.batches

    def batches(stepper, examples, **settings):
        examples.dataset.augments_on_device = True
        return real_batches(stepper, examples, **settings)

    with mock.patch.object(Stepper, "batches", batches):
        yield


@contextmanager
def too_large_for_fp16():
    """Give a new Conformer a layer whose output overflows in fp16."""
    real_init = Stepper.__init__

    def init(stepper, model, *arguments, **settings):
        weights = [p for name, p in model.named_parameters() if name.endswith("down.weight")]
        weights[-1].data *= 1e6
        real_init(stepper, model, *arguments, **settings)

    with mock.patch.object(Stepper, "__init__", init):
        yield


@contextmanager
def claiming_bf16():
    """So that the precision trial has two candidates, and figures, on any x86 processor."""
    real_read = Path.read_text

    def read(path, *arguments, **settings):
        text = real_read(path, *arguments, **settings)
        return text.replace(" sse2 ", " sse2 avx512_bf16 ") if path.name == "cpuinfo" else text

    with mock.patch.object(Path, "read_text", read):
        yield


@contextmanager
def slow_fp32_products():
    """So that the trial goes on from timing a product to timing whole passes."""
    real_mm = torch.mm

    def mm(left, right, **settings):
        if left.dtype == torch.float32:
            time.sleep(0.05)
        return real_mm(left, right, **settings)

    with mock.patch.object(torch, "mm", mm):
        yield


def unfinished(name, bad_batch):
    run = Path(name)
    flags = [f"--steps={LAST_STEP}", f"--save-every-steps={SAVED_STEP}"]
    with killed_after(SAVED_STEP, bad_batch):
        CASES[name].start(run, "--precision=fp32", *flags)
    return run


def pinned():
    """It began with a trial, went on in fp16, pinned a module, and met a bad batch."""
    run = Path("pinned")
    case = CASES["conformer"]
    with too_large_for_fp16(), slow_fp32_products(), killed_after(1):
        case.start(run, "--precision=auto", f"--steps={LAST_STEP}", "--save-every-steps=1")
    with augmenting_in_the_batch(), killed_after(SAVED_STEP, bad_batch=True):
        case.resume(run, "--precision=fp16", "--accept-changes")
    return run


def keep(run, case, folder):
    """Copy what a resume needs, and give what the copy is expected to do."""
    older = [path.name for path in sorted(run.glob("checkpoints/step-*"))[:-1]]
    kept = shutil.copytree(run, folder / run, ignore=shutil.ignore_patterns(*NOT_NEEDED, *older))
    for config in kept.rglob("config.json"):
        config.write_text(config.read_text().replace(str(recorded.FORMATS), "/corpora"))
    trial = shutil.copytree(kept, Path("resumed", run))
    expected = {"pins": recorded.saved_state(trial)["pins"]}
    for failure in trial.glob("failures/step-*"):
        expected["replay"] = recorded.command("replay", failure)[1].strip()
    case.resume(trial)
    return expected | {"curves": recorded.curves(trial)}


def curve(name):
    run = Path("curves", name)
    CASES[name].start(run, "--precision=fp32", f"--steps={CURVE_STEPS}")
    return recorded.curves(run)


def commands():
    """Each command's arguments, and for one that takes a recipe, each recipe's flags."""
    restricted = {flag for flags in OWN_FLAGS.values() for flag in flags}
    found = {}
    for name in re.findall(r"^  (\w+)  ", recorded.succeed("--help"), re.M):
        flags = recorded.offered(name)
        arguments = recorded.positionals(name)
        if arguments[:1] != ["RECIPE"]:
            found[name] = {"positionals": arguments, "flags": flags}
            continue
        for recipe in STUDIED if name == "study" else OWN_FLAGS:
            refused = restricted - set(OWN_FLAGS[recipe])
            taken = {flag: choices for flag, choices in flags.items() if flag not in refused}
            found[f"{name} {recipe}"] = {"positionals": arguments[1:], "flags": taken}
    return found


def record(folder):
    runs = {}
    for name in (*OWN_FLAGS, "wav2vec2-lora"):
        runs[name] = keep(unfinished(name, bad_batch=name in OWN_FLAGS), CASES[name], folder)
    runs["pinned"] = keep(pinned(), CASES["conformer"], folder)
    documents = {
        "runs.json": runs,
        "curves.json": {name: curve(name) for name in CASES},
        "draws.json": recorded.draws(),
        "commands.json": commands(),
        "library.json": recorded.library(),
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=1) + "\n")


def main():
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    folder = Path(sys.argv[1]).resolve()
    if folder.exists():
        sys.exit(f"{folder} exists, and a record is never written again. Name a new folder.")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), claiming_bf16():
        os.environ["HALFSTEP_CACHE"] = str(Path(scratch, "cache"))
        record(folder)


if __name__ == "__main__":
    main()
