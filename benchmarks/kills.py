"""Kill a random rank again and again, and go on with another number of processes each time.

As ``torchrun`` does, it sends the survivors SIGTERM at once, and gives them 30 s. ``measure`` runs
this file in a process of its own, from which the ranks are forked.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from jobs import step_lines
from ranks import ForkedJob
from timing import Row
from torch import nn

from halfstep import Examples, Loss, Stepper
from halfstep.models.conformer import Conformer, ConformerConfig

_PROCESS_COUNTS = (2, 3, 4)
_SECONDS_AFTER_SIGTERM = 30
_PATIENCE_SECONDS = 180
_SHARE_DURING_START = 0.1
_CLASSES = 12
_LOSS_TOLERANCE = 1e-4


class Life(NamedTuple):
    """One start of the job."""

    folder: Path
    """Where its ranks note what they do."""
    size: int
    victim: int | None


class Utterances:
    """Random features of 0.4 to 1 s with three labels each, and fresh noise in each epoch."""

    def __init__(self) -> None:
        self.seconds = [0.4 + index % 7 / 10 for index in range(150)]

    def __getitem__(self, index: int) -> dict:
        generator = torch.Generator().manual_seed(index)
        features = torch.randn(round(100 * self.seconds[index]), 80, generator=generator)
        labels = torch.randint(1, _CLASSES, (3,), generator=generator)
        return {
            "id": index,
            "features": features + torch.randn_like(features) / 10,
            "labels": labels,
        }


def _collate(examples: list[dict]) -> dict:
    features = [example["features"] for example in examples]
    return {
        "ids": [example["id"] for example in examples],
        "features": nn.utils.rnn.pad_sequence(features, batch_first=True),
        "lengths": [len(frames) for frames in features],
        "labels": torch.stack([example["labels"] for example in examples]),
    }


def _loss(model: nn.Module, batch: dict) -> Loss:
    log_probs, frames = model(batch["features"], batch["lengths"])
    labels = batch["labels"]
    lengths = [labels.shape[1]] * len(labels)
    total = nn.functional.ctc_loss(log_probs.transpose(0, 1), labels, frames, lengths, 0, "sum")
    return Loss(total, sum(lengths))


def _train(run: Path, notes: Path, steps: int | None, rank: int) -> None:
    """Train a small Conformer. Note each step's utterances before it, and that it was applied."""
    torch.manual_seed(0)
    model = Conformer(
        ConformerConfig(front_channels=16, width=64, layers=2, heads=2, hidden=128), _CLASSES
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, eps=1e-5)
    data = Utterances()
    examples = Examples(data, data.seconds, _collate)
    with (
        Stepper(model, optimizer, _loss, "fp32", clip_norm=5.0, run_dir=run, seed=0) as stepper,
        (notes / f"steps-{rank}.jsonl").open("w", buffering=1) as file,
    ):
        settings = {"batch_seconds": 6, "max_duration": 2, "save_every_steps": 7}
        for batches in stepper.batches(examples, steps=steps, **settings):
            ids = [index for batch in batches for index in batch["ids"]]
            file.write(json.dumps({"step": stepper.steps + 1, "ids": ids}) + "\n")
            file.write(json.dumps({"applied": stepper.step(*batches).step}) + "\n")


def _notes(life: Life, rank: int) -> list[dict]:
    path = life.folder / f"steps-{rank}.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def _last_applied(life: Life) -> int:
    """Return the last step that a survivor applied."""
    survivors = [rank for rank in range(life.size) if rank != life.victim]
    notes = [note for rank in survivors for note in _notes(life, rank)]
    return max((note.get("applied", 0) for note in notes), default=0)


def _utterances_by_step(lives: list[Life]) -> tuple[dict[int, list[int]], int]:
    """Return what each step was last trained on, and how many applied steps were begun again."""
    by_step = {}
    applied = 0
    repeated = 0
    for life in lives:
        of_life = defaultdict(list)
        for rank in range(life.size):
            for note in _notes(life, rank):
                if "ids" in note:
                    of_life[note["step"]] += note["ids"]
        repeated += sum(step <= applied for step in of_life)
        by_step |= {step: sorted(ids) for step, ids in of_life.items()}
        applied = max(applied, _last_applied(life))
    return by_step, repeated


def _live(run: Path, life: Life, steps: int | None, rng: random.Random) -> bool:
    """Start the job, and kill its victim if it has one. Return false if anything hangs."""
    job = ForkedJob(life.size, partial(_train, run, life.folder, steps), life.folder)
    if life.victim is None:
        return job.wait(_PATIENCE_SECONDS)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    awaits_a_step = rng.random() > _SHARE_DURING_START
    while awaits_a_step and not _last_applied(life):
        if time.monotonic() > deadline or not all(rank.is_alive() for rank in job.ranks):
            job.wait(0)
            return False
        time.sleep(0.02)
    time.sleep(rng.uniform(0, 0.3))
    job.ranks[life.victim].kill()
    time.sleep(rng.uniform(0, 0.1))  # torchrun looks ten times a second
    for process in job.ranks:
        process.terminate()
    return job.wait(_SECONDS_AFTER_SIGTERM)


def _run(folder: Path, kills: int, seed: int) -> dict:
    rng = random.Random(seed)
    lives: list[Life] = []
    hangs = 0
    for number in range(kills):
        size = rng.choice([n for n in _PROCESS_COUNTS if not lives or n != lives[-1].size])
        lives.append(Life(folder / f"life-{number}", size, victim=rng.randrange(size)))
        hangs += not _live(folder / "killed", lives[-1], None, rng)
    steps = max(map(_last_applied, lives)) + 5
    lives.append(Life(folder / "last-life", 2, victim=None))
    hangs += not _live(folder / "killed", lives[-1], steps, rng)
    unbroken = Life(folder / "only-life", 1, victim=None)
    _live(folder / "unbroken", unbroken, steps, rng)

    trained, repeated = _utterances_by_step(lives)
    expected, _ = _utterances_by_step([unbroken])
    lines = step_lines(folder / "killed")
    pairs = zip(lines, step_lines(folder / "unbroken"), strict=False)
    return {
        "steps": steps,
        "kills_of_rank_0": sum(life.victim == 0 for life in lives),
        "hangs": hangs,
        "repeated_steps": repeated,
        "steps_with_other_utterances": sum(trained.get(n) != expected[n] for n in expected),
        "is_logged_once": [line["step"] for line in lines] == list(range(1, steps + 1)),
        "loss_error": max(abs(line["loss"] / other["loss"] - 1) for line, other in pairs),
    }


def measure(kills: int = 50) -> list[Row]:
    """Compare a run that is killed again and again with an unbroken one on one process."""
    command = [sys.executable, __file__, f"--kills={kills}"]
    process = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    found = json.loads(process.stdout)
    result = (
        f"{found['hangs']} hangs, {found['repeated_steps']} applied steps repeated, "
        f"{found['steps_with_other_utterances']} of {found['steps']} steps with other utterances; "
        f"losses differ by {found['loss_error']:.0e}"
    )
    if not found["is_logged_once"]:
        result += "; the log does NOT have each step once"
    title = (
        f"{kills} kills of a random rank ({found['kills_of_rank_0']} of rank 0), 2 to 4 processes"
    )
    return [Row(title, result)]


def main() -> None:
    """Print the findings as JSON, and fail unless they are all good."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and the messages")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found = _run(arguments.keep or Path(folder), arguments.kills, arguments.seed)
    print(json.dumps(found))
    faults = found["hangs"] + found["repeated_steps"] + found["steps_with_other_utterances"]
    if faults or not found["is_logged_once"] or not found["loss_error"] < _LOSS_TOLERANCE:
        sys.exit(1)


if __name__ == "__main__":
    main()
