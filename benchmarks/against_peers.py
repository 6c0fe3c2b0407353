"""The base Conformer's training speed beside torchaudio's and SpeechBrain's, on AN4 clips."""

import csv
import json
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import soundfile
from common import ratios, spread

from halfstep import Options, Stepper
from halfstep.data.layouts.detect import read_training
from halfstep.recipes import registry
from halfstep.recipes.conformer.clips import collate

CLIPS = 32
PEERS = ("torchaudio", "speechbrain")


def choose_batches(corpus: Path, count: int) -> list[list]:
    """Evenly spaced batches of the whole corpus sorted by length, so that the peers pad little."""
    utterances = read_training([corpus])[0].utterances
    utterances.sort(key=lambda utterance: soundfile.info(utterance.path).duration)
    batches = [utterances[at : at + CLIPS] for at in range(0, len(utterances) - CLIPS + 1, CLIPS)]
    return [batches[int((i + 0.5) * len(batches) / count)] for i in range(min(count, len(batches)))]


def run(corpus: Path, peers_python: Path, batch_count: int, rounds: int) -> list[tuple[str, str]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        chosen, listing = choose_batches(corpus, batch_count), folder / "list.csv"
        with listing.open("w", newline="") as file:
            rows = [(u.path.absolute(), u.text) for batch in chosen for u in batch]
            csv.writer(file).writerows([("path", "text"), *rows])
        shared = {"data": (listing,), "valid": (listing,), "preset": "base", "device": "cpu"}

        plain = registry.build("conformer", Options(**shared, no_augment=True))
        audio_seconds = float(plain.data.lengths.sum())
        arrays = {"batches": len(chosen), "classes": plain.model.head.out_features}
        for number in range(len(chosen)):
            batch = collate([plain.data.dataset[number * CLIPS + i] for i in range(CLIPS)])
            for field in ("features", "lengths", "labels", "label_lengths"):
                arrays[f"{field}{number}"] = np.asarray(getattr(batch, field))
        np.savez(folder / "work.npz", **arrays)

        recipe = registry.build("conformer", Options(**shared))
        stepper = Stepper(
            recipe.model, recipe.optimizer, recipe.loss, "auto", lambda _: 0.1, 2.0, folder / "run"
        )
        stack.enter_context(stepper)
        feed = stepper.batches(recipe.data, batch_seconds=audio_seconds / len(chosen))
        stack.enter_context(closing(feed))
        peers, facts, waits = {}, {}, []

        def epoch(name: str) -> float:
            """Unpadded seconds of audio per second."""
            if name == "halfstep":
                reports = [stepper.step(*next(feed)) for _ in chosen]
                waits.extend(r.phase_seconds["data"] / r.step_seconds for r in reports)
                return sum(r.audio_seconds for r in reports) / sum(r.step_seconds for r in reports)
            if name not in peers:
                command = [
                    peers_python,
                    Path(__file__).with_name("peer.py"),
                    name,
                    folder / "work.npz",
                ]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                peers[name] = stack.enter_context(subprocess.Popen(command, **pipes))
            print("epoch", file=peers[name].stdin, flush=True)
            facts[name] = json.loads(peers[name].stdout.readline())
            return audio_seconds / facts[name]["seconds"]

        order = [PEERS[0], "halfstep", PEERS[1]]
        speeds = {name: [] for name in order}
        for turn in range(rounds + 1):  # the first epoch is not counted
            for name in order[:: (-1) ** turn]:
                speeds[name] += [epoch(name)][: min(turn, 1)]

    size = sum(parameter.numel() for parameter in recipe.model.parameters())
    facts["halfstep"] = {"precision": stepper.precision, "parameters": size}
    results = [
        (
            f"{name}, {f['parameters'] / 1e6:.1f} M, {f['precision']}: audio s/s",
            spread(speeds[name]),
        )
        for name, f in facts.items()
    ]
    results += [(f"halfstep / {p}", spread(ratios(speeds["halfstep"], speeds[p]))) for p in PEERS]
    return [*results, ("waiting for data, share of a step", spread(waits, ".2%"))]
