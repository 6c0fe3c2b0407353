"""Kill a run again and again, at random moments and during saves, and check that no bit differs."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO

from jobs import make_corpus, step_lines, wait_until

MOMENTS = {"start": 1, "step": 5, "save": 4}
"""What a kill may be aimed at, with its weight in the draw."""


def training_command(corpus: Path, run: Path, steps: int) -> list[str]:
    """Return the command that starts the run, or resumes it."""
    command = [sys.executable, "-m", "halfstep", "train", "conformer", str(corpus), f"--out={run}"]
    command += ["--preset=tiny", "--precision=fp16", f"--steps={steps}"]
    command += ["--workers=1", "--save-every-steps=2", "--devices=1"]
    return command


def log_modified_at(run: Path) -> int:
    """Return when the run last logged a step, or 0 if it has not."""
    log = run / "metrics.jsonl"
    return log.stat().st_mtime_ns if log.exists() else 0


def is_saving(run: Path) -> bool:
    """Say whether the run has a checkpoint that is half written."""
    return any(run.glob("checkpoints/.*.partial"))


def kill_once(command: list[str], run: Path, rng: random.Random, log: IO[bytes]) -> str:
    """Start the command, kill it at a random one of ``MOMENTS``, and return which it hit."""
    modified_before = log_modified_at(run)

    def has_logged() -> bool:
        return log_modified_at(run) != modified_before

    [aim] = rng.choices(list(MOMENTS), weights=list(MOMENTS.values()))
    process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        if aim == "start":  # and no later than its first step, or a fast machine would finish
            deadline = time.monotonic() + rng.uniform(0.5, 5)
            wait_until(lambda: time.monotonic() > deadline or has_logged(), process)
        else:
            wait_until(has_logged, process)
            target_step = len(step_lines(run)) + rng.randint(1, 4)
            wait_until(lambda: len(step_lines(run)) >= target_step, process)
            if aim == "save":
                wait_until(lambda: is_saving(run), process)
            else:
                time.sleep(rng.uniform(0, 0.1))
    finally:
        process.kill()

    was_killed = process.wait() < 0
    if not was_killed:
        sys.exit(f"The run ended by itself with status {process.returncode}: see {log.name}")
    if is_saving(run):
        return "save"
    return "start" if aim == "start" else "step"


def results_of(run: Path) -> dict[str, object]:
    """Return what a kill must not change, by file: the log's figures, and the saved tensors."""
    logged_keys = ("step", "loss", "grad_norm", "audio_seconds")
    results = {"metrics.jsonl": [[step[key] for key in logged_keys] for step in step_lines(run)]}
    last_checkpoint = max(run.glob("checkpoints/step-*"))
    for file in [*last_checkpoint.glob("*.safetensors"), run / "best/model.safetensors"]:
        results[str(file.relative_to(run))] = file.read_bytes()
    return results


def main() -> None:
    """Compare a run that is killed many times with one that is left alone."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    steps = 8 * arguments.kills + 20  # enough for the run to outlast its kills

    with tempfile.TemporaryDirectory() as name, tempfile.NamedTemporaryFile(delete=False) as log:
        folder = Path(name)
        corpus = make_corpus(folder / "data", 40)
        killed = folder / "killed"
        uninterrupted = folder / "uninterrupted"
        command = training_command(corpus, killed, steps)
        moments = [kill_once(command, killed, rng, log) for _ in range(arguments.kills)]
        for run in (killed, uninterrupted):
            subprocess.run(training_command(corpus, run, steps), stdout=log, stderr=log, check=True)
        actual = results_of(killed)
        expected = results_of(uninterrupted)

    differing = [file for file in expected if actual.get(file) != expected[file]]
    if differing:
        sys.exit(f"These differ: {', '.join(differing)}. See {log.name}")
    Path(log.name).unlink()
    counts = {moment: moments.count(moment) for moment in MOMENTS}
    print(f"{len(moments)} kills in {steps} steps, by moment {counts}: no bit differs.")


if __name__ == "__main__":
    main()
