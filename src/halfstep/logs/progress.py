"""The progress bar of a run, and the account of where its time went."""

import datetime
import time
from collections import Counter
from collections.abc import Mapping
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

from halfstep.runtime.system.console import is_interactive, say
from halfstep.runtime.timers import PHASES

_LINE_EVERY_SECONDS = 30


class Progress:
    """A bar with the time left on a terminal; in a log file, a line every half minute."""

    def __init__(self, first_step: int, total_steps: int) -> None:
        self._first, self._total = first_step, total_steps
        self._draws = is_interactive()
        self._start = self._last_line = self._padding = 0.0
        self._phases: Counter[str] = Counter()
        self._steps, self._audio, self._seconds, self._loss = 0, 0.0, 0.0, 0.0
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, soft_wrap=True),
            disable=not self._draws,
            redirect_stdout=False,
            refresh_per_second=2,
            transient=True,
        )
        self._task = self._bar.add_task("starting", total=total_steps, completed=first_step)

    def __enter__(self) -> Self:
        if self._draws:
            self._bar.start()
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._draws:
            self._bar.stop()

    def update(
        self,
        step: int,
        loss: float,
        audio_seconds: float,
        seconds: float,
        by: Mapping[str, float],
        padding_share: float | None,
    ) -> None:
        now = time.monotonic()
        if not self._steps:
            self._start = self._last_line = now - seconds
        self._steps += 1
        self._audio += audio_seconds
        self._seconds += seconds
        self._phases.update(by)
        self._padding += padding_share or 0
        self._loss += (loss - self._loss) / min(self._steps, 50)
        left = (now - self._start) / self._steps * (self._total - step)
        line = (
            f"step {step}/{self._total}  loss {self._loss:.3f}  "
            f"{self._audio / self._seconds:.0f} s of audio/s  "
            f"{datetime.timedelta(seconds=round(left))} left"
        )
        self._bar.update(self._task, completed=step, description=line)
        if not self._draws and (self._steps == 1 or now - self._last_line > _LINE_EVERY_SECONDS):
            self._last_line = now
            say(line)

    def say_phases(self) -> None:
        if not self._steps:
            return
        shares = {phase: self._phases[phase] / self._seconds for phase in PHASES}
        parts = ", ".join(f"{phase} {share:.1%}" for phase, share in shares.items())
        padding = f" Padding was {self._padding / self._steps:.0%} of the batches."
        took = f"A step took {1000 * self._seconds / self._steps:.0f} ms"
        say(f"{took}: {parts}.{padding if self._padding else ''}")
