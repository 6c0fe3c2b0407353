"""All runs of the jobs, one on each core at a time, as a table's rows and a plot."""

import math
import os
import queue
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timing import Row

from time_to_accuracy import curves, plot
from time_to_accuracy.curves import Curve
from time_to_accuracy.jobs import JOBS, Job, Runner


def measure(names: Sequence[str], corpora: Path, keep_in: Path | None) -> list[Row]:
    """Run the named jobs. Curves that are in ``keep_in`` already are not measured again."""
    free_cores = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(free_cores.qsize()) as pool:
        folder = keep_in or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        futures = {}
        for name in names:
            job = JOBS[name]
            for runner in (*job.ours, *job.peer_runners()):
                stored = curves.path_of(folder, name, runner)
                futures[name, runner.name] = pool.submit(
                    _curve_of, runner, corpora / job.corpus, stored, free_cores
                )
        results = {name: {} for name in names}
        for (name, runner_name), future in futures.items():
            results[name][runner_name] = future.result()

    if keep_in:
        plot.draw(keep_in, keep_in / "time_to_accuracy.png")
    return [row for name in names for row in _rows(name, JOBS[name], results[name])]


def _curve_of(runner: Runner, corpus: Path, stored: Path, free_cores: queue.SimpleQueue) -> Curve:
    if not stored.exists():
        core = free_cores.get()
        try:
            curve = curves.record(runner, corpus, core, log=stored.with_suffix(".log"))
        finally:
            free_cores.put(core)
        curves.write(stored, curve)
    return curves.read(stored)


def _rows(name: str, job: Job, by_runner: dict[str, Curve]) -> list[Row]:
    """Give each run's times and WERs, and ours as a share of the time of the peer's best."""
    rows = []
    minutes = {}
    for runner, curve in by_runner.items():
        minutes[runner] = curves.minutes_to(curve, job.target_wer) or math.inf
        reached = "never" if math.isinf(minutes[runner]) else f"{minutes[runner]:.1f} min"
        best_wer = min(point.wer for point in curve)
        result = f"{reached}; at best {best_wer:.1f}%, in a run of {curve[-1].minutes:.1f} min"
        rows.append(Row(f"{name}: {runner}, to {job.target_wer:g}% WER", result))

    peer_minutes = min(minutes[runner.name] for runner in job.peer_runners())
    for runner in job.ours:
        if math.isfinite(minutes[runner.name]) and math.isfinite(peer_minutes):
            share = minutes[runner.name] / peer_minutes
            rows.append(Row(f"{name}: {runner.name}, share of the peer's time", f"{share:.2f}"))
    return rows
