"""A recipe and its peers training on the same clips, an epoch each in turn."""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import soundfile
from common import ratios, spread

from halfstep import Options, Recipe
from halfstep.data.corpus.layouts.splits import Reader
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
        names = {("halfstep" if p == "auto" else f"halfstep/{p}"): p for p in entry.precisions}
        orders = {"recipe": entry.recipe, "options": {"device": track.device, **entry.options}}
        orders |= {"folder": folder, "clips": entry.clips, "batches": count}
        orders |= {"audio_seconds": audio_seconds, "same_batches": entry.same_batches}

        def started(name: str) -> subprocess.Popen:
            if name in names:
                given = json.dumps(orders | {"precision": names[name]}, default=str)
                command = [sys.executable, Path(__file__).with_name("ours.py"), given]
            else:
                script = Path(__file__).with_name("peers") / f"{entry.script}.py"
                command = [
                    track.pythons[entry.script],
                    script,
                    name,
                    folder / "work.npz",
                    track.device,
                ]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            runner = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(runner.kill)  # the loader's forked workers keep its input open
            _ask(runner, "epoch")
            return runner

        # One at a time, since each measures its precisions as it starts.
        runners = {name: started(name) for name in (*entry.peers[:1], *names, *entry.peers[1:])}
        epochs = {name: [] for name in runners}
        for turn in range(track.rounds):
            for name in list(runners)[:: (-1) ** turn]:
                epochs[name].append({"audio_seconds": audio_seconds} | _ask(runners[name], "epoch"))
        flop = _ask(runners["halfstep"], "count")["flop_an_audio_second"]

    speeds = {n: [e["audio_seconds"] / e["seconds"] for e in found] for n, found in epochs.items()}
    facts, ours, rows = {name: found[-1] for name, found in epochs.items()}, epochs["halfstep"], []
    for name, last in facts.items():
        what = (
            f"{name}, {last['parameters'] / 1e6:.1f} M, {last['precision']}: audio s/s; peak memory"
        )
        peak = max(epoch["peak_bytes"] for epoch in epochs[name])
        rows.append((what, f"{spread(speeds[name])}; {peak / 1e9:.1f} GB"))
    for name in names:
        alike = [peer for peer in entry.peers if peer.endswith(f"/{names[name]}")]
        for peer in entry.peers if name == "halfstep" else alike:
            rows.append((f"{name} over {peer}", spread(ratios(speeds[name], speeds[peer]))))
    best = max(epoch["best_rate"] for epoch in ours)
    shares = [flop * speed / best for speed in speeds["halfstep"]]
    rows.append(
        (f"share of the best product rate, {best / 1e9:,.0f} GFLOP/s", spread(shares, ".0%"))
    )
    rows.append(("waiting for data, share of a step", spread([e["waited"] for e in ours], ".2%")))
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    return [(f"{entry.recipe}: {what}", value) for what, value in rows], medians, facts


def _ask(runner: subprocess.Popen, order: str) -> dict:
    print(order, file=runner.stdin, flush=True)
    if not (answer := runner.stdout.readline()):
        raise RuntimeError(f"{runner.args[1].name} ended without an answer")
    return json.loads(answer)


def _write_work(entry: Entry, options: Options, count: int, folder: Path) -> float:
    recipe = registry.build(entry.recipe, replace(options, device="cpu"))
    arrays, audio_seconds = {"batches": count, **entry.facts(recipe)}, 0.0
    for number in range(count):
        examples = [recipe.data.dataset[number * entry.clips + i] for i in range(entry.clips)]
        audio_seconds += sum(example.seconds for example in examples)
        arrays |= {f"{k}{number}": np.asarray(v) for k, v in entry.arrays(recipe, examples).items()}
    np.savez(folder / "work.npz", **arrays)
    return audio_seconds
