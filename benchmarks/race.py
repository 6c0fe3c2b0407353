"""A race: a recipe and its peers (other toolkits) train on the same clips, an epoch each in turn.

Each runner is a process of its own: ``race_halfstep.py``, or a script in ``peers/``. They start and
warm up side by side on a GPU, but whatever is timed runs alone: see ``race_processes.py``.
"""

import statistics
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from race_entries import FP32, HALFSTEP, OTHER_PRECISION, WHOLE_WINDOW, Entry
from race_processes import Child, ChildFailed, Processes
from timing import Row, median_and_range, order_of_round, ratios
from workloads import FINE_TUNING_RECIPES

from halfstep.precision.formats import HALF_DTYPES

_BENCHMARKS = Path(__file__).parent


@dataclass(frozen=True)
class Setup:
    """Where and for how long a race is run."""

    corpus: Path | None
    """``None`` makes one up."""
    device: str
    rounds: int
    """Timed epochs, after warming up."""
    peer_python: str
    """The interpreter that runs the peers' script."""
    counts_flops: bool = False


@dataclass(frozen=True)
class Epoch:
    """A runner's answer about one epoch. The fields with defaults are halfstep's alone."""

    precision: str
    parameters: int
    seconds: float
    audio_seconds: float
    peak_bytes: float
    waiting_share: float | None = None
    """The share of the time spent waiting for data."""
    best_matmul_rate: float | None = None
    """FLOP/s of a large matmul on a CPU, just after the epoch."""
    paths: Sequence[str] = ()
    graphs_recorded: int = 0
    skipped_steps: int = 0
    events: Mapping[str, int] = field(default_factory=dict)
    """How many of each kind the steps have had since the start."""


@dataclass(frozen=True)
class StartUp:
    """What a runner took to get ready, with its imports done and its features cached."""

    seconds: float
    """Until its precision was chosen, which for halfstep includes the first step."""
    peak_bytes: float
    """Until then."""
    warm_up_seconds: float
    graphs: int
    """Recorded by the end of warming up, those of the trials included."""


@dataclass
class Result:
    """What a race measured, by runner."""

    entry: Entry
    start_ups: dict[str, StartUp] = field(default_factory=dict)
    epochs: dict[str, list[Epoch]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """Why each runner dropped out. Those have no epochs."""
    flop_per_audio_second: float | None = None
    """In halfstep's matmuls."""

    def speeds(self, runner: str) -> list[float]:
        """Return a runner's seconds of audio per second in each epoch."""
        return [epoch.audio_seconds / epoch.seconds for epoch in self.epochs[runner]]

    def median_speed(self, runner: str) -> float:
        """Return a runner's median seconds of audio per second."""
        return statistics.median(self.speeds(runner))

    def speedups(self, runner: str, over: str) -> list[float]:
        """Return one runner's speed over another's, in each round."""
        return ratios(self.speeds(runner), self.speeds(over))

    def rows(self) -> list[Row]:
        """Return the race's rows of the table."""
        rows = [*self._speed_rows(), *self._ratio_rows(), *self._efficiency_rows()]
        title = self.entry.recipe + (", long clips" if self.entry.joins_clips else "")
        return [Row(f"{title}: {row.measure}", row.result) for row in rows]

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
        for runner in (HALFSTEP, *self.entry.variants):
            for peer in self.entry.peers:
                if runner == HALFSTEP or peer.partition("/")[2] == runner.partition("/")[2]:
                    speedups = self.speedups(runner, over=peer)
                    rows.append(Row(f"{runner} over {peer}", median_and_range(speedups)))
        return rows

    def _efficiency_rows(self) -> list[Row]:
        epochs = self.epochs[HALFSTEP]
        best_rate = max(epoch.best_matmul_rate for epoch in epochs)
        rates = [self.flop_per_audio_second * speed for speed in self.speeds(HALFSTEP)]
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
    """Run one race by itself, and raise ``ChildFailed`` if any runner drops out."""
    with closing(Processes()) as processes:
        result = run_race_among(processes, entry, setup, room=nullcontext())
    if result.failures:
        raise ChildFailed("; ".join(result.failures.values()))
    return result


def run_race_among(
    processes: Processes, entry: Entry, setup: Setup, room: AbstractContextManager
) -> Result:
    """Run a race beside others. It enters ``room`` before it takes any of the device's memory."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        race = _Race(processes, entry, setup, Path(folder))
        try:
            race.prepare()
            stack.enter_context(room)
            race.start_and_warm_up()
            race.time_rounds()
        finally:
            race.end()
    return race.result


class _Race:
    """A race's processes. They are started at once, so that they import while the data is made."""

    def __init__(self, processes: Processes, entry: Entry, setup: Setup, folder: Path) -> None:
        self.result = Result(entry)
        self._processes = processes
        self._setup = setup
        self._folder = folder
        self._peers_audio_seconds = 0.0

        def start(name: str, python: str, script: str, *arguments: object) -> Child:
            command = [python, _BENCHMARKS / script, *arguments]
            return processes.start(f"{entry.recipe}: {name}", command)

        self._preparer = start("data", sys.executable, "race_data.py")
        self._runners = {}
        for name in (HALFSTEP, *entry.variants):
            self._runners[name] = start(name, sys.executable, "race_halfstep.py", entry.recipe)
        script = "trainer" if entry.recipe in FINE_TUNING_RECIPES else entry.recipe
        for name in entry.peers:
            arguments = (name, folder / "work.npz", setup.device)
            self._runners[name] = start(name, setup.peer_python, f"peers/{script}.py", *arguments)

    def prepare(self) -> None:
        """Have the lists, the feature cache and the peers' batches made."""
        answer = self._preparer.ask(
            "prepare",
            entry=asdict(self.result.entry),
            folder=str(self._folder),
            corpus=self._setup.corpus and str(self._setup.corpus),
            device=self._setup.device,
        )
        self._preparer.end()
        self.result.entry = Entry(**answer["entry"])
        self._peers_audio_seconds = answer["audio_seconds"]

    def start_and_warm_up(self) -> None:
        """Get all runners ready. halfstep's variants wait for what its first runner chooses."""
        entry = self.result.entry
        at_once = len(self._runners) if self._setup.device == "cuda" else 1
        futures = []

        def get_ready(name: str, **request: object) -> None:
            runner = self._runners[name]
            with self._may_drop_out(name):
                start = runner.running_seconds
                started = runner.ask("start", **request)
                seconds = runner.running_seconds - start
                if name == HALFSTEP:
                    for variant in entry.variants:
                        request = self._request_of_variant(variant, started)
                        futures.append(pool.submit(get_ready, variant, **request))
                warm = runner.ask("warm up")
                self.result.start_ups[name] = StartUp(
                    seconds=seconds,
                    peak_bytes=started["peak_bytes"],
                    warm_up_seconds=runner.running_seconds - start - seconds,
                    graphs=warm.get("graphs", 0),
                )

        with ThreadPoolExecutor(at_once) as pool:
            request = self._request(HALFSTEP, entry, "auto", paths=None)
            futures.append(pool.submit(get_ready, HALFSTEP, **request))
            futures += [pool.submit(get_ready, name) for name in entry.peers]
            for future in futures:  # the first has added the variants' by the time that it is done
                future.result()

    def time_rounds(self) -> None:
        """Have the runners train an epoch each in turn, with all other processes paused."""
        epochs = self.result.epochs
        epochs.update({name: [] for name in self._runners if name in self.result.start_ups})
        with self._processes.paused():
            for round_number in range(self._setup.rounds):
                for name in order_of_round(epochs, round_number):
                    with self._may_drop_out(name), self._runners[name].turn():
                        # halfstep reports its own audio. The peers' is that of their batches.
                        answer = {"audio_seconds": self._peers_audio_seconds}
                        answer |= self._runners[name].ask("epoch")
                        epochs[name].append(Epoch(**answer))
        if self._setup.counts_flops and HALFSTEP in epochs:
            count = self._runners[HALFSTEP].ask("count")
            self.result.flop_per_audio_second = count["flop_per_audio_second"]

    def end(self) -> None:
        """End all of this race's processes."""
        for child in (self._preparer, *self._runners.values()):
            child.end()

    @contextmanager
    def _may_drop_out(self, name: str) -> Iterator[None]:
        try:
            yield
        except ChildFailed as failure:
            self.result.failures[name] = str(failure)
            self.result.epochs.pop(name, None)

    def _request_of_variant(self, variant: str, chosen: dict) -> dict:
        """A variant takes the fast paths that ``auto`` has chosen, which saves its own trials."""
        entry = self.result.entry
        if variant == FP32:
            return self._request(variant, entry, "fp32", paths=None)
        if variant == WHOLE_WINDOW:
            entry = replace(entry, options={**entry.options, "whole_window": True})
            return self._request(variant, entry, chosen["precision"], chosen["paths"])
        assert variant == OTHER_PRECISION
        if chosen["precision"] in HALF_DTYPES:
            return self._request(variant, entry, "tf32", chosen["paths"])
        return self._request(variant, entry, "bf16", paths=None)

    def _request(self, runner: str, entry: Entry, precision: str, paths: list[str] | None) -> dict:
        return {
            "run": runner.replace("/", " "),
            "entry": asdict(entry),
            "folder": str(self._folder),
            "device": self._setup.device,
            "precision": precision,
            "paths": paths,
        }
