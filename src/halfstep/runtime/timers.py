"""Time per phase of a step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

PHASES = ("data", "transfer", "forward", "backward", "update", "saving")


class PhaseTimer:
    """Adds up seconds by phase. On CUDA, where calls return before their work is done, it puts
    events in the stream and reads them when they have passed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._events: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def host(self, phase: str) -> Iterator[None]:
        """Time work that the calling thread does or waits for."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[phase] += time.perf_counter() - start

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
            self._events.append((phase, start, self._mark()))

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def collect(self, wait: bool = True) -> dict[str, float]:
        """The seconds since the last call, by phase.

        Without ``wait``, what the device has yet to finish is left for the next call.
        """
        seconds, self._seconds = self._seconds, dict.fromkeys(PHASES, 0.0)
        if wait and self._events:
            self._events[-1][2].synchronize()
        while self._events and self._events[0][2].query():
            phase, start, end = self._events.pop(0)
            seconds[phase] += start.elapsed_time(end) / 1000
        return seconds
