"""Trains a GAN recipe in fp32, bf16 and fp16, and compares the runs' mel losses.

    python benchmarks/gan_precision.py hifigan CORPUS --out runs --adversarial-from 0

Further flags go to ``halfstep train``. A CPU rehearses fp16. The exit status is 1 if a batch was
lost, the discriminators sat a step out, or a mel loss is further from fp32's than the tolerance.
The runs resume, so the script may be stopped and started again.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from halfstep.runtime.system.console import table

PRECISIONS = ("fp32", "bf16", "fp16")
_LAST_SHARE = 1 / 3
_LOSING_EVENTS = ("data", "divergence", "stop")


class Outcome(NamedTuple):
    """What a run's logs say."""

    adversarial_steps: int
    """Those that updated both the discriminators and the generator."""
    lost_batches: int
    """Those that were skipped, or that lost an example."""
    pinned_modules: int
    overflows: int
    """The steps that were replayed at a lower loss scale."""
    mel_loss: float
    """The mean of the run's last third."""


def _lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def read_outcome(run: Path) -> Outcome:
    """Read a finished run."""
    steps = [line for line in _lines(run / "metrics.jsonl") if "step_seconds" in line]
    events = _lines(run / "events.jsonl")
    last_steps = steps[-max(round(_LAST_SHARE * len(steps)), 1) :]
    return Outcome(
        adversarial_steps=sum(len(step["optimizers"]) > 1 for step in steps),
        lost_batches=sum(event["kind"] in _LOSING_EVENTS for event in events),
        pinned_modules=sum(event["kind"] == "precision" for event in events),
        overflows=sum(event["kind"] == "overflow" for event in events),
        mel_loss=statistics.fmean(step["parts"]["mel"] for step in last_steps),
    )


def main() -> None:
    """Train in each precision, and print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("recipe")
    parser.add_argument("corpus")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the three runs")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--tolerance", type=float, default=0.05, help="as a share of fp32's loss")
    arguments, flags = parser.parse_known_args()

    outcomes = {}
    for precision in PRECISIONS:
        run = arguments.out / precision
        command = [sys.executable, "-m", "halfstep", "train", arguments.recipe, arguments.corpus]
        command += [f"--out={run}", f"--steps={arguments.steps}", f"--precision={precision}"]
        command += [f"--validate-every-steps={arguments.steps}", *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
        outcomes[precision] = read_outcome(run)

    rows = [("precision", *(name.replace("_", " ") for name in Outcome._fields), "against fp32")]
    has_failed = False
    for precision, outcome in outcomes.items():
        difference = outcome.mel_loss / outcomes["fp32"].mel_loss - 1
        *counts, mel_loss = outcome
        rows.append((precision, *map(str, counts), f"{mel_loss:.4f}", f"{difference:+.2%}"))
        is_whole = outcome.adversarial_steps == arguments.steps and not outcome.lost_batches
        has_failed |= not is_whole or abs(difference) > arguments.tolerance
    print(table(rows))
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
