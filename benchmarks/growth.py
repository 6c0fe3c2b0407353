"""How soon the command starts, and how its time and memory grow with the corpus and the run.

Each public function returns rows of the table. Memory is read from Linux's ``/proc``.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
from jobs import SAMPLE_RATE, WORDS, make_corpus, speak, step_lines
from timing import Row, median_and_range

# Runs the command that it is given, and prints the seconds from importing torch to the end of the
# first step.
_TIME_THE_FIRST_STEP = """
import os, sys, time, torch

start = time.perf_counter()
from halfstep.cli.main import main
from halfstep.engine.stepper import Stepper

step = Stepper.step

def step_and_exit(*arguments):
    step(*arguments)
    print(time.perf_counter() - start, flush=True)
    sys.exit()

Stepper.step = step_and_exit
main(sys.argv[1:])
"""


def start_up(an4: Path) -> list[Row]:
    """Time ``halfstep --help``, and a training run up to the end of its first step."""
    help_seconds = []
    for _ in range(5):
        start = time.perf_counter()
        _run_python("-m", "halfstep", "--help")
        help_seconds.append(time.perf_counter() - start)

    first_step_seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(4):
            run = Path(folder, str(number))
            output = _run_python(
                "-c", _TIME_THE_FIRST_STEP, "train", "conformer", an4, "--out", run
            )
            first_step_seconds.append(float(output))
    with_warm_cache = first_step_seconds[1:]
    return [
        Row("halfstep --help, seconds", median_and_range(help_seconds)),
        Row(
            "from importing torch to the end of small's first step, warm cache",
            median_and_range(with_warm_cache),
        ),
    ]


def growth() -> list[Row]:
    """Measure an epoch on a corpus, on ten times as many clips, and on clips ten times as long.

    Each trains ``tiny`` with a cold cache, on 100 s of audio a step.
    """
    rng = np.random.default_rng(0)
    return [
        _measure_epoch(clips=400, words=8, rng=rng),
        _measure_epoch(clips=4000, words=8, rng=rng),
        _measure_epoch(clips=400, words=80, rng=rng),
    ]


def _measure_epoch(clips: int, words: int, rng: np.random.Generator) -> Row:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = _write_corpus(folder, clips, words, rng)
        start = time.perf_counter()
        process = _start_training(corpus, "--epochs=1", "--batch-seconds=100", "--precision=fp32")
        peak_mb = 0.0
        while process.poll() is None:
            peak_mb = max(peak_mb, _memory_mb(process, "VmHWM"))
            time.sleep(0.05)
        total_seconds = time.perf_counter() - start
        steps = step_lines(folder / "run")
    audio_seconds = sum(step["audio_seconds"] for step in steps)
    step_seconds = sum(step["step_seconds"] for step in steps)
    return Row(
        f"{clips:,} clips of {words} words, {audio_seconds:,.0f} s of audio",
        f"{total_seconds:.1f} s in all, {step_seconds:.1f} s in steps, {peak_mb:.0f} MB",
    )


def flat_memory(steps: int = 10_000) -> list[Row]:
    """Follow the resident memory through a long run, to show that it does not grow.

    It trains ``tiny`` with every default, so with new shapes, validations, checkpoints and reports.
    """
    megabytes_by_fifth: list[list[float]] = [[] for _ in range(5)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        process = _start_training(make_corpus(folder, 400), f"--steps={steps}")
        while process.poll() is None:
            resident_mb = _memory_mb(process, "VmRSS")
            step = _last_logged_step(folder / "run")
            if step is not None:
                fifth = min(5 * step // steps, 4)
                megabytes_by_fifth[fifth].append(resident_mb)
            time.sleep(1)
    result = ", ".join(f"{statistics.median(samples):.0f}" for samples in megabytes_by_fifth)
    return [Row(f"resident MB in each fifth of {steps:,} steps", result)]


def _run_python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True).stdout.decode()


def _write_corpus(folder: Path, clips: int, words: int, rng: np.random.Generator) -> Path:
    """Write clips that all have the same number of words, and return the path of their list."""
    lines = ["path,text"]
    for number in range(clips):
        transcript = rng.choice(list(WORDS), words).tolist()
        soundfile.write(folder / f"{number}.wav", speak(transcript, rng), SAMPLE_RATE)
        lines.append(f"{number}.wav,{' '.join(transcript)}")
    corpus = folder / "list.csv"
    corpus.write_text("\n".join(lines))
    return corpus


def _start_training(corpus: Path, *flags: str) -> subprocess.Popen:
    """Start training a ``tiny`` Conformer, with ``run`` and ``cache`` beside the corpus's list."""
    folder = corpus.parent
    command = [sys.executable, "-m", "halfstep", "train", "conformer", str(corpus)]
    return subprocess.Popen(
        [*command, f"--out={folder / 'run'}", "--preset=tiny", *flags],
        env=os.environ | {"HALFSTEP_CACHE": str(folder / "cache")},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _memory_mb(process: subprocess.Popen, field: str) -> float:
    """Read a field of the process's status, or 0 if the process has just ended."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    kilobytes = re.search(rf"{field}:\s*(\d+)", status)
    return int(kilobytes[1]) / 1024 if kilobytes else 0.0


def _last_logged_step(run: Path) -> int | None:
    """Parse only the log's last whole line, so as to take little time from the run."""
    log = run / "metrics.jsonl"
    if not log.exists():
        return None
    whole_lines = log.read_text().split("\n")[:-1]
    return json.loads(whole_lines[-1])["step"] if whole_lines else None
