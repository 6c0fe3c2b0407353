"""Measuring the time that each phase of a step takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

PHASES = ("data", "transfer", "forward", "backward", "update", "saving")
GRAPH_PHASE = "graph"
"""Forward and backward in one CUDA graph, which cannot be timed apart. Listed only if used."""


class _CudaInterval(NamedTuple):
    """Two events in a CUDA stream, around some work of one phase."""

    phase: str
    start: torch.cuda.Event
    end: torch.cuda.Event


class PhaseTimer:
    """Adds up seconds by phase.

    On CUDA, calls return before their work is done. So there it puts events in the stream, and
    reads them when the device has passed them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._unread: list[_CudaInterval] = []

    @contextmanager
    def host(self, phase: str) -> Iterator[None]:
        """Time work that the calling thread does or waits for."""
        start = time.perf_counter()
        try:
            yield
        finally:
            _add(self._seconds, phase, time.perf_counter() - start)

    @contextmanager
    def device(self, phase: str) -> Iterator[None]:
        """Time work that is queued on the device."""
        if self._device.type != "cuda":
            with self.host(phase):
                yield
            return
        start = self._mark()
        try:
            yield
        finally:
            self._unread.append(_CudaInterval(phase, start, end=self._mark()))

    def _mark(self) -> torch.cuda.Event:
        """Record an event at the end of the current stream."""
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def collect(self, wait: bool = True) -> dict[str, float]:
        """Return the seconds of each phase since the last call.

        Without ``wait``, what the device has yet to finish is left for the next call.
        """
        seconds = self._seconds
        self._seconds = dict.fromkeys(PHASES, 0.0)
        if wait and self._unread:
            self._unread[-1].end.synchronize()
        while self._unread and self._unread[0].end.query():
            interval = self._unread.pop(0)
            milliseconds = interval.start.elapsed_time(interval.end)
            _add(seconds, interval.phase, milliseconds / 1000)
        return seconds


def _add(seconds: dict[str, float], phase: str, more: float) -> None:
    seconds[phase] = seconds.get(phase, 0.0) + more
