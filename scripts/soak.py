"""Kill a run again and again, at random moments and during saves, and check that no bit differs."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jobs import make_corpus, step_lines, wait_until


def kill_once(command: list[str], run: Path, rng: random.Random, log) -> str:
    """Start the command and kill it. Returns what it was doing."""

    def stamp() -> int:
        return (run / "metrics.jsonl").stat().st_mtime_ns if (run / "metrics.jsonl").exists() else 0

    def is_saving() -> bool:
        return any(run.glob("checkpoints/.*.partial"))

    before, aim = stamp(), rng.choices(["start", "step", "save"], [1, 5, 4])[0]
    process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        if aim == "start":  # and no later than its first step, or a fast machine would finish
            deadline = time.monotonic() + rng.uniform(0.5, 5)
            wait_until(lambda: time.monotonic() > deadline or stamp() != before, process)
        else:
            wait_until(lambda: stamp() != before, process)
            target = len(step_lines(run)) + rng.randint(1, 4)
            wait_until(lambda: len(step_lines(run)) >= target, process)
            if aim == "save":
                wait_until(is_saving, process)
            else:
                time.sleep(rng.uniform(0, 0.1))
    finally:
        process.kill()
    if process.wait() >= 0:
        sys.exit(f"The run ended by itself with status {process.returncode}: see {log.name}")
    return "save" if is_saving() else "step" if aim == "save" else aim


def fingerprint(run: Path) -> dict[str, object]:
    last = max(run.glob("checkpoints/step-*"))
    files = [*last.glob("*.safetensors"), run / "best/model.safetensors"]
    log = [(m["step"], m["loss"], m["grad_norm"], m["audio_seconds"]) for m in step_lines(run)]
    return {"metrics.jsonl": log} | {str(f.relative_to(run)): f.read_bytes() for f in files}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as name, tempfile.NamedTemporaryFile(delete=False) as log:
        folder, steps = Path(name), 8 * arguments.kills + 20
        command = [sys.executable, "-m", "halfstep", "train", "conformer"]
        command += [str(make_corpus(folder / "data", 40)), "--preset=tiny", "--precision=fp16"]
        command += [
            f"--steps={steps}",
            "--workers=1",
            "--save-every-steps=2",
            "--devices=1",
            "--out",
        ]
        killed, whole = folder / "killed", folder / "whole"
        moments = [kill_once([*command, killed], killed, rng, log) for _ in range(arguments.kills)]
        for run in (killed, whole):
            subprocess.run([*command, run], stdout=log, stderr=log, check=True)
        found, wanted = fingerprint(killed), fingerprint(whole)
    if different := [name for name in wanted if found.get(name) != wanted[name]]:
        sys.exit(f"These differ: {', '.join(different)}. See {log.name}")
    Path(log.name).unlink()
    counts = {moment: moments.count(moment) for moment in ("start", "step", "save")}
    print(f"{len(moments)} kills in {steps} steps, by moment {counts}: no bit differs.")


if __name__ == "__main__":
    main()
