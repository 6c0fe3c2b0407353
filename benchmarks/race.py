"""A recipe and its peers training on the same clips, an epoch each in turn."""

import csv
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import soundfile
from common import ratios, spread

from halfstep import Options, Recipe, Stepper
from halfstep.data.layouts.splits import Reader
from halfstep.recipes import registry

Rows = list[tuple[str, str]]


@dataclass(frozen=True)
class Track:
    """Where a race is held."""

    corpus: Path
    device: str
    rounds: int
    pythons: Mapping[str, str]
    """The interpreter for each of the peers' scripts."""


@dataclass(frozen=True)
class Entry:
    recipe: str
    script: str
    peers: Sequence[str]
    clips: int
    batches: int
    arrays: Callable[[Recipe, list], dict]
    """What a peer needs of some examples."""
    facts: Callable[[Recipe], dict] = lambda _: {}
    options: Mapping[str, object] = field(default_factory=dict)
    precisions: Sequence[str] = ("auto",)
    same_batches: bool = False
    """Ours too trains on the peers' batches. By seconds, it would have to mix far-apart lengths."""


def write_list(corpus: Path, clips: int, count: int, listing: Path) -> int:
    """Evenly spaced batches of the whole corpus sorted by length, so that the peers pad little."""
    utterances = Reader().training([corpus])[0].utterances
    utterances.sort(key=lambda utterance: soundfile.info(utterance.audio.path).duration)
    batches = [utterances[at : at + clips] for at in range(0, len(utterances) - clips + 1, clips)]
    count = min(count, len(batches))
    chosen = [u for i in range(count) for u in batches[int((i + 0.5) * len(batches) / count)]]
    with listing.open("w", newline="") as file:
        rows = [(u.audio.path.absolute(), u.text) for u in chosen]
        csv.writer(file).writerows([("path", "text"), *rows])
    return count


def race(entry: Entry, track: Track) -> tuple[Rows, dict[str, float], dict[str, dict]]:
    """The table's rows, and each runner's median speed in audio seconds a second, and its facts."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        count = write_list(track.corpus, entry.clips, entry.batches, folder / "list.csv")
        write_list(track.corpus, 1, 1, folder / "valid.csv")  # so that nothing is held out
        lists = {"data": (folder / "list.csv",), "valid": (folder / "valid.csv",)}
        options = Options(**lists, device=track.device, **entry.options)
        audio_seconds = _write_work(entry, replace(options, no_augment=True), count, folder)
        facts, waits, runners = {}, [], {}

        def ours(name: str, precision: str) -> Callable[[], float]:
            recipe = registry.build(entry.recipe, options)
            parts = recipe.model, recipe.optimizer, recipe.loss, precision, lambda _: 0.1
            stepper = Stepper(*parts, recipe.clip_norm, folder / precision, split=recipe.split)
            stack.enter_context(stepper)
            size = sum(p.numel() for p in recipe.model.parameters() if p.requires_grad)
            workers = 4 if track.device == "cuda" else 1
            plan = {"batch_seconds": audio_seconds / count, "save_every_seconds": None}
            feed = stack.enter_context(
                closing(stepper.batches(recipe.data, workers=workers, **plan))
            )

            def step(number: int):
                if not entry.same_batches:
                    return stepper.step(*next(feed))
                start, rows = time.perf_counter(), np.arange(entry.clips) + number * entry.clips
                batches = recipe.data.load([rows], 0, 0)
                loading, report = time.perf_counter() - start, stepper.step(*batches)
                phases = report.phase_seconds | {"data": loading}
                return replace(
                    report, step_seconds=report.step_seconds + loading, phase_seconds=phases
                )

            def epoch() -> float:
                reports = list(map(step, range(count)))
                waits.extend(r.phase_seconds["data"] / r.step_seconds for r in reports)
                facts[name] = {"precision": stepper.precision, "parameters": size}
                return sum(r.audio_seconds for r in reports) / sum(r.step_seconds for r in reports)

            return epoch

        def theirs(name: str) -> Callable[[], float]:
            script = Path(__file__).with_name("peers") / f"{entry.script}.py"
            command = [track.pythons[entry.script], script, name, folder / "work.npz", track.device]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            peer = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(peer.kill)  # the loader's forked workers keep its input open

            def epoch() -> float:
                print("epoch", file=peer.stdin, flush=True)
                facts[name] = json.loads(peer.stdout.readline())
                return audio_seconds / facts[name]["seconds"]

            return epoch

        names = {("halfstep" if p == "auto" else f"halfstep/{p}"): p for p in entry.precisions}
        order = [*entry.peers[:1], *names, *entry.peers[1:]]
        for name in order:  # one at a time, since each measures its precisions as it starts
            runners[name] = ours(name, names[name]) if name in names else theirs(name)
            runners[name]()
        speeds = {name: [] for name in order}
        for turn in range(track.rounds):
            for name in order[:: (-1) ** turn]:
                speeds[name].append(runners[name]())

    rows = [
        (
            f"{name}, {f['parameters'] / 1e6:.1f} M, {f['precision']}: audio s/s",
            spread(speeds[name]),
        )
        for name, f in facts.items()
    ]
    for name in names:
        alike = [peer for peer in entry.peers if peer.endswith(f"/{names[name]}")]
        for peer in entry.peers if name == "halfstep" else alike:
            rows.append((f"{name} over {peer}", spread(ratios(speeds[name], speeds[peer]))))
    rows.append(("waiting for data, share of a step", spread(waits, ".2%")))
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    return [(f"{entry.recipe}: {what}", value) for what, value in rows], medians, facts


def _write_work(entry: Entry, options: Options, count: int, folder: Path) -> float:
    recipe = registry.build(entry.recipe, replace(options, device="cpu"))
    arrays, audio_seconds = {"batches": count, **entry.facts(recipe)}, 0.0
    for number in range(count):
        examples = [recipe.data.dataset[number * entry.clips + i] for i in range(entry.clips)]
        audio_seconds += sum(example.seconds for example in examples)
        arrays |= {f"{k}{number}": np.asarray(v) for k, v in entry.arrays(recipe, examples).items()}
    np.savez(folder / "work.npz", **arrays)
    return audio_seconds
