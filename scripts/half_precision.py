"""Train a recipe's small preset for 300 steps in each precision, and compare the last 50 losses."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from jobs import step_lines

from halfstep import Options
from halfstep.recipes.training import train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recipe")
parser.add_argument("corpus", type=Path)
parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "fp16"])
parser.add_argument("--batch-seconds", type=float)
arguments = parser.parse_args()

for precision in arguments.precisions:
    with tempfile.TemporaryDirectory() as folder:
        run, asked = (
            Path(folder),
            {"precision": precision, "batch_seconds": arguments.batch_seconds},
        )
        train(
            arguments.recipe,
            Options(data=(arguments.corpus,), out=run, steps=300, workers=0, **asked),
        )
        lines = (
            (run / "events.jsonl").read_text().splitlines()
            if (run / "events.jsonl").exists()
            else []
        )
        kinds = [json.loads(line)["kind"] for line in lines]
        loss = statistics.mean(line["loss"] for line in step_lines(run)[-50:])
    counts = ", ".join(f"{kind} {kinds.count(kind)}" for kind in ("data", "overflow", "precision"))
    print(f"{arguments.recipe} in {precision}: loss {loss:.4f}; events: {counts}", flush=True)
