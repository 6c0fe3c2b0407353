"""Train a recipe's small preset for 300 steps in each precision, and compare the last 50 losses."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from jobs import step_lines

STEPS = 300
COMPARED_STEPS = 50
REPORTED_EVENTS = ("data", "overflow", "precision")


def train(arguments: argparse.Namespace, precision: str, run: Path) -> None:
    """Train with the command, in one process. What it prints goes to standard error."""
    command = [sys.executable, "-m", "halfstep", "train", arguments.recipe, arguments.corpus]
    command += [f"--out={run}", f"--precision={precision}", f"--steps={STEPS}"]
    command += ["--workers=0", "--devices=1"]
    if arguments.batch_seconds is not None:
        command.append(f"--batch-seconds={arguments.batch_seconds}")
    subprocess.run(command, stdout=sys.stderr, check=True)


def count_events(run: Path) -> Counter[str]:
    """Count a run's events by kind."""
    log = run / "events.jsonl"
    lines = log.read_text().splitlines() if log.exists() else []
    return Counter(json.loads(line)["kind"] for line in lines)


def main() -> None:
    """Print a line for each precision."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "fp16"])
    parser.add_argument("--batch-seconds", type=float)
    arguments = parser.parse_args()

    for precision in arguments.precisions:
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder)
            train(arguments, precision, run)
            events = count_events(run)
            loss = statistics.mean(step["loss"] for step in step_lines(run)[-COMPARED_STEPS:])
        counts = ", ".join(f"{kind} {events[kind]}" for kind in REPORTED_EVENTS)
        print(f"{arguments.recipe} in {precision}: loss {loss:.4f}; events: {counts}", flush=True)


if __name__ == "__main__":
    main()
