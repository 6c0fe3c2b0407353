"""Running a training command on one core, and noting when each of its WERs appears."""

import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from time_to_accuracy.jobs import Runner, copy_corpus

_POLL_SECONDS = 0.25


class Point(NamedTuple):
    """A validation."""

    minutes: float
    """Since the command was given."""
    wer: float


Curve = list[Point]


def minutes_to(curve: Curve, wer: float) -> float | None:
    """Give the time of the first validation at that WER or below, if there was one."""
    return next((point.minutes for point in curve if point.wer <= wer), None)


def path_of(folder: Path, job_name: str, runner: Runner) -> Path:
    """Give the file in which a run's curve is kept."""
    stem = re.sub(r"\W+", "-", f"{job_name} {runner.name}")
    return folder / f"{stem}.json"


def read(path: Path) -> Curve:
    """Read a curve that was kept."""
    return [Point(*point) for point in json.loads(path.read_text())]


def write(path: Path, curve: Curve) -> None:
    """Keep a curve, as a list of minutes and WERs."""
    path.write_text(json.dumps([[round(value, 2) for value in point] for point in curve]) + "\n")


def record(runner: Runner, corpus: Path, core: int, log: Path) -> Curve:
    """Train to the end on one core, with an empty cache. The command's output goes to ``log``."""
    with tempfile.TemporaryDirectory() as name, log.open("w") as output:
        folder = Path(name)
        train, dev = copy_corpus(corpus, folder)
        command = [*runner.command, train, "--valid", dev, "--out", folder / "run"]
        began = time.perf_counter()
        process = subprocess.Popen(
            ["taskset", "--cpu-list", str(core), *command],
            env=os.environ | {"OMP_NUM_THREADS": "1", "HALFSTEP_CACHE": str(folder / "cache")},
            stdout=output,
            stderr=output,
        )
        curve = _follow(process, folder / "run/metrics.jsonl", began)
    if process.returncode:
        raise RuntimeError(f"{runner.name} has failed. Its output is in {log}.")
    return curve


def _follow(process: subprocess.Popen, metrics: Path, began: float) -> Curve:
    curve = []
    bytes_read = 0
    has_ended = False
    while not has_ended:
        time.sleep(_POLL_SECONDS)
        has_ended = process.poll() is not None
        minutes = (time.perf_counter() - began) / 60
        for line in _whole_lines(metrics, bytes_read):
            bytes_read += len(line)
            scores = json.loads(line)
            if "valid_wer" in scores:
                curve.append(Point(minutes, scores["valid_wer"]))
    return curve


def _whole_lines(path: Path, offset: int) -> list[bytes]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(offset)
        return [line for line in file if line.endswith(b"\n")]
