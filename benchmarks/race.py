"""A race: a recipe and its peers (other toolkits) train on the same clips, an epoch each in turn.

Each runner is a process of its own: ``race_halfstep.py``, or a script in ``peers/``. It trains an
epoch for each line on its standard input, and answers with a line of JSON.
"""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import soundfile
from race_halfstep import Job
from timing import Row, median_and_range, order_of_round, ratios
from workloads import build_recipe

from halfstep import Recipe
from halfstep.data.corpus.layouts.splits import CorpusReader

_BENCHMARKS = Path(__file__).parent


@dataclass(frozen=True)
class Setup:
    """Where and for how long a race is run."""

    corpus: Path
    device: str
    rounds: int
    """Timed epochs, after one to warm up."""
    peer_python: str
    """The interpreter that runs the peers' script."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A recipe's race: its peers, and the batches that all train on."""

    recipe: str
    script: str
    """The peers' script in ``peers/``, without its suffix."""
    peers: Sequence[str]
    """Names that the script knows. One like ``torchaudio/fp32`` is a variant of a peer."""
    clips: int
    """In a batch."""
    batches: int
    """In an epoch."""
    peer_batch: Callable[[Recipe, list], dict]
    """Turns a batch's examples into the arrays that the peers need."""
    peer_settings: Callable[[Recipe], dict] = lambda _recipe: {}
    """Gives whatever else the peers need to build their model."""
    options: Mapping[str, object] = field(default_factory=dict)
    """Fields of ``halfstep.Options``."""
    precisions: Sequence[str] = ("auto",)
    """halfstep has a runner for each."""
    same_batches: bool = False
    """halfstep too trains on the peers' batches. By seconds, it would mix far-apart lengths."""

    @property
    def halfstep_runners(self) -> dict[str, str]:
        """The precision of each of halfstep's runners, by the runner's name."""
        runners = {}
        for precision in self.precisions:
            name = "halfstep" if precision == "auto" else f"halfstep/{precision}"
            runners[name] = precision
        return runners


@dataclass(frozen=True)
class Epoch:
    """A runner's answer about one epoch."""

    precision: str
    parameters: int
    seconds: float
    audio_seconds: float
    peak_bytes: float
    waiting_share: float | None = None
    """The share of the time that halfstep waited for data."""
    best_matmul_rate: float | None = None
    """FLOP/s of a large matmul in halfstep's process, just after the epoch."""


@dataclass(frozen=True)
class Result:
    """What a race measured."""

    entry: Entry
    epochs: Mapping[str, Sequence[Epoch]]
    """By runner."""
    flop_per_audio_second: float
    """In halfstep's matmuls."""

    def speeds(self, runner: str) -> list[float]:
        """Return a runner's seconds of audio per second in each epoch."""
        return [epoch.audio_seconds / epoch.seconds for epoch in self.epochs[runner]]

    def median_speed(self, runner: str) -> float:
        """Return a runner's median seconds of audio per second."""
        return statistics.median(self.speeds(runner))

    def rows(self) -> list[Row]:
        """Return the race's rows of the table."""
        rows = [*self._speed_rows(), *self._ratio_rows(), *self._efficiency_rows()]
        return [Row(f"{self.entry.recipe}: {row.measure}", row.result) for row in rows]

    def _speed_rows(self) -> list[Row]:
        rows = []
        for runner, epochs in self.epochs.items():
            last = epochs[-1]
            peak_gb = max(epoch.peak_bytes for epoch in epochs) / 1e9
            label = f"{runner}, {last.parameters / 1e6:.1f} M, {last.precision}"
            result = f"{median_and_range(self.speeds(runner))}; {peak_gb:.1f} GB"
            rows.append(Row(f"{label}: audio s/s; peak memory", result))
        return rows

    def _ratio_rows(self) -> list[Row]:
        """Compare ``auto`` with every peer, and a fixed precision with the peers that share it."""
        rows = []
        for runner, precision in self.entry.halfstep_runners.items():
            for peer in self.entry.peers:
                if precision == "auto" or peer.endswith(f"/{precision}"):
                    speedups = ratios(self.speeds(runner), self.speeds(peer))
                    rows.append(Row(f"{runner} over {peer}", median_and_range(speedups)))
        return rows

    def _efficiency_rows(self) -> list[Row]:
        epochs = self.epochs["halfstep"]
        best_rate = max(epoch.best_matmul_rate for epoch in epochs)
        rates = [self.flop_per_audio_second * speed for speed in self.speeds("halfstep")]
        rate_shares = [rate / best_rate for rate in rates]
        waiting_shares = [epoch.waiting_share for epoch in epochs]
        return [
            Row(
                f"share of the best matmul rate, {best_rate / 1e9:,.0f} GFLOP/s",
                median_and_range(rate_shares, ".0%"),
            ),
            Row("waiting for data, share of a step", median_and_range(waiting_shares, ".2%")),
        ]


def run_race(entry: Entry, setup: Setup) -> Result:
    """Prepare the data, start and warm up every runner, and have them train in turn."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        batches = _write_list(setup.corpus, folder / "list.csv", entry.clips, entry.batches)
        # With a validation list of its own, nothing is held out from the training list.
        _write_list(setup.corpus, folder / "valid.csv", clips=1, batches=1)
        audio_seconds = _write_peer_batches(entry, batches, folder)

        # One at a time, since each times its precisions as it starts.
        runners = {}
        for name in (*entry.peers[:1], *entry.halfstep_runners, *entry.peers[1:]):
            if name in entry.halfstep_runners:
                job = Job(
                    recipe=entry.recipe,
                    options={"device": setup.device, **entry.options},
                    precision=entry.halfstep_runners[name],
                    folder=str(folder),
                    clips=entry.clips,
                    batches=batches,
                    audio_seconds=audio_seconds,
                    same_batches=entry.same_batches,
                )
                job_json = json.dumps(asdict(job), default=str)
                command = [sys.executable, _BENCHMARKS / "race_halfstep.py", job_json]
            else:
                script = _BENCHMARKS / "peers" / f"{entry.script}.py"
                command = [setup.peer_python, script, name, folder / "work.npz", setup.device]
            runners[name] = _start_and_warm_up(command, stack)

        epochs = {name: [] for name in runners}
        for round_number in range(setup.rounds):
            for name in order_of_round(runners, round_number):
                # halfstep reports its own audio. The peers' is that of their batches.
                answer = {"audio_seconds": audio_seconds} | _ask(runners[name], "epoch")
                epochs[name].append(Epoch(**answer))
        count = _ask(runners["halfstep"], "count")
    return Result(entry, epochs, count["flop_per_audio_second"])


def _start_and_warm_up(command: list, stack: ExitStack) -> subprocess.Popen:
    runner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stack.enter_context(runner)
    stack.callback(runner.kill)  # the loader's forked workers keep its input open
    _ask(runner, "epoch")
    return runner


def _ask(runner: subprocess.Popen, request: str) -> dict:
    print(request, file=runner.stdin, flush=True)
    answer = runner.stdout.readline()
    if not answer:
        script = runner.args[1]
        raise RuntimeError(f"{script.name} ended without an answer")
    return json.loads(answer)


def _write_list(corpus: Path, destination: Path, clips: int, batches: int) -> int:
    """List the clips of up to ``batches`` batches, and return how many batches that made.

    They are evenly spaced among the batches of the whole corpus sorted by length, so that the peers
    pad little.
    """
    utterances = CorpusReader().training([corpus])[0].utterances
    utterances.sort(key=lambda utterance: soundfile.info(utterance.audio.path).duration)
    available = len(utterances) // clips
    batches = min(batches, available)
    with destination.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("path", "text"))
        for number in range(batches):
            first = clips * int((number + 0.5) * available / batches)
            for utterance in utterances[first : first + clips]:
                writer.writerow((utterance.audio.path.absolute(), utterance.text))
    return batches


def _write_peer_batches(entry: Entry, batches: int, folder: Path) -> float:
    """Write the peers' features and labels to ``work.npz``, and return their seconds of audio."""
    recipe = build_recipe(
        entry.recipe,
        data=(folder / "list.csv",),
        valid=(folder / "valid.csv",),
        device="cpu",
        no_augment=True,
        **entry.options,
    )
    arrays = {"batches": batches, **entry.peer_settings(recipe)}
    audio_seconds = 0.0
    for number in range(batches):
        first = number * entry.clips
        examples = [recipe.data.dataset[index] for index in range(first, first + entry.clips)]
        audio_seconds += sum(example.seconds for example in examples)
        for name, values in entry.peer_batch(recipe, examples).items():
            arrays[f"{name}{number}"] = np.asarray(values)
    np.savez(folder / "work.npz", **arrays)
    return audio_seconds
