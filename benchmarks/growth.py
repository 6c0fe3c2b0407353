"""How the command's time and memory grow with the corpus and the run, and how soon it starts."""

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
from common import spread
from jobs import WORDS, make_corpus, speak, step_lines

Rows = list[tuple[str, str]]

_FIRST_STEP = """
import os, sys, time, torch
start = time.perf_counter()
from halfstep.cli.main import main
from halfstep.engine.stepper import Stepper
step = Stepper.step
def once(*given):
    step(*given)
    print(time.perf_counter() - start, flush=True)
    sys.exit()
Stepper.step = once
main(sys.argv[1:])
"""


def _train(folder: Path, listing: Path, *flags: object) -> subprocess.Popen:
    command = [sys.executable, "-m", "halfstep", "train", "conformer", listing, *flags]
    environment = os.environ | {"HALFSTEP_CACHE": str(folder / "cache")}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(list(map(str, command)), env=environment, **quiet)


def _resident_mb(process: subprocess.Popen, field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0.0


def start_up(an4: Path) -> Rows:
    def timed(*command: object) -> tuple[float, str]:
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, check=True)
        return time.perf_counter() - start, done.stdout.decode()

    helps = [timed("-m", "halfstep", "--help")[0] for _ in range(5)]
    with tempfile.TemporaryDirectory() as folder:
        train = "-c", _FIRST_STEP, "train", "conformer", an4, "--out"
        firsts = [float(timed(*train, Path(folder, str(n)))[1]) for n in range(4)][1:]
    return [
        ("halfstep --help, seconds", spread(helps)),
        ("from importing torch to the end of small's first step, warm cache", spread(firsts)),
    ]


def growth() -> Rows:
    """An epoch of ``tiny`` with a cold cache, 100 s of audio a step."""
    rows, rng = [], np.random.default_rng(0)
    for clips, words in ((400, 8), (4000, 8), (400, 80)):
        with tempfile.TemporaryDirectory() as name:
            folder, lines = Path(name), ["path,text"]
            for number in range(clips):
                said = rng.choice(list(WORDS), words).tolist()
                soundfile.write(folder / f"{number}.wav", speak(said, rng), 16000)
                lines.append(f"{number}.wav,{' '.join(said)}")
            (listing := folder / "list.csv").write_text("\n".join(lines))
            flags = "--preset", "tiny", "--epochs", 1, "--batch-seconds", 100, "--precision", "fp32"
            start, peak = time.perf_counter(), 0.0
            process = _train(folder, listing, "--out", folder / "run", *flags)
            while process.poll() is None:
                peak = max(peak, _resident_mb(process, "VmHWM"))
                time.sleep(0.05)
            seconds, steps = time.perf_counter() - start, step_lines(folder / "run")
            audio, stepping = (sum(s[k] for s in steps) for k in ("audio_seconds", "step_seconds"))
            what = f"{clips:,} clips of {words} words, {audio:,.0f} s of audio"
            rows.append((what, f"{seconds:.1f} s in all, {stepping:.1f} s in steps, {peak:.0f} MB"))
    return rows


def flat_memory(steps: int = 10_000) -> Rows:
    """``tiny`` with every default, so with new shapes, validations, checkpoints and reports."""
    with tempfile.TemporaryDirectory() as name:
        run = (folder := Path(name)) / "run"
        process = _train(
            folder, make_corpus(folder, 400), "--out", run, "--preset", "tiny", "--steps", steps
        )
        by_fifth: list[list[float]] = [[] for _ in range(5)]
        while process.poll() is None:
            resident = _resident_mb(process, "VmRSS")
            if (log := run / "metrics.jsonl").exists() and (
                lines := log.read_text().split("\n")[:-1]
            ):
                step = json.loads(lines[-1])["step"]
                by_fifth[min(5 * step // steps, 4)].append(resident)
            time.sleep(1)
    medians = ", ".join(f"{statistics.median(found):.0f}" for found in by_fifth)
    return [(f"resident MB in each fifth of {steps:,} steps", medians)]
