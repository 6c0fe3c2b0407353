"""Showing how far a scan of audio has come: as a bar on a terminal, and as lines in a log."""

import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from halfstep.runtime.system import console

T = TypeVar("T")

_LONG_SCAN_CLIPS = 2000
_FIRST_LINE_SECONDS = 5.0
_MOST_SECONDS_BETWEEN_LINES = 60.0


def with_progress(
    results: Iterable[T], total: int, known: int, ranks: int, noun: str = "clips"
) -> Iterator[T]:
    """Iterate over the results of ``total`` clips or shards. ``known`` others need no reading."""
    if total >= _LONG_SCAN_CLIPS and noun == "clips":
        where = f" on {ranks} processes" if ranks > 1 else ""
        rest = f", and {known:,} are known already" if known else ""
        _print(f"Reading the audio of {total:,} clips{where}{rest}. After a stop, this goes on.")
    if console.is_interactive():
        return console.track(results, total, "Reading audio" if noun == "clips" else "Listing")
    return _with_lines(results, total, noun)


def _with_lines(results: Iterable[T], total: int, noun: str) -> Iterator[T]:
    next_line = _FIRST_LINE_SECONDS
    for done, result in enumerate(results, 1):
        yield result
        if done == 1:  # the wait for it is mostly that for the workers to start
            start = time.monotonic()
            continue
        elapsed = time.monotonic() - start
        if elapsed >= next_line and done < total:
            left = timedelta(seconds=round(elapsed / (done - 1) * (total - done)))
            _print(f"Read {done:,} of {total:,} {noun} ({done / total:.0%}), {left} to go.")
            next_line = elapsed + min(elapsed, _MOST_SECONDS_BETWEEN_LINES)


def _print(line: str) -> None:
    """Print past ``console.say``, since a run's log must not depend on timings or on the cache."""
    if console.is_main_process():
        console.print_aside(line)
