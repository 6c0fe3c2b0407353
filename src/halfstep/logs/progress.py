"""The progress bar of a run, and the account of where its time went."""

import datetime
import math
import shutil
import time
from collections import Counter
from collections.abc import Mapping
from typing import Self

from rich import progress
from rich.console import Console

from halfstep.runtime.system.console import is_interactive, printable, say
from halfstep.runtime.timers import GRAPH_PHASE, PHASES

_MAX_SECONDS_LEFT = datetime.timedelta.max.days * 24 * 3600
_LINE_EVERY_SECONDS = 30
_LOSS_SMOOTHING_STEPS = 50
_LEAST_BAR_COLUMNS = 12
_LOG_LINE_COLUMNS = 200


class Progress:
    """A bar with the time left on a terminal; in a log file, a line every half minute."""

    def __init__(self, first_step: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._draws_bar = is_interactive()
        self._started_at = 0.0
        self._last_line_at = 0.0
        self._smoothed_loss = 0.0
        self._smoothed_parts: dict[str, float] = {}

        # Sums over the steps that this process has taken.
        self._steps = 0
        self._seconds = 0.0
        self._audio_seconds = 0.0
        self._padding_shares = 0.0
        self._phase_seconds: Counter[str] = Counter()

        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, soft_wrap=True),
            disable=not self._draws_bar,
            redirect_stdout=False,
            refresh_per_second=2,
            transient=True,
        )
        self._task = self._bar.add_task("starting", total=total_steps, completed=first_step)

    def __enter__(self) -> Self:
        if self._draws_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._draws_bar:
            self._bar.stop()

    def update(
        self,
        step: int,
        loss: float,
        audio_seconds: float,
        seconds: float,
        phase_seconds: Mapping[str, float],
        padding_share: float | None,
        parts: Mapping[str, float],
    ) -> None:
        """Count a step that took ``seconds``, divided as in ``phase_seconds``, and show it."""
        now = time.monotonic()
        is_first_step = self._steps == 0
        if is_first_step:
            self._started_at = now - seconds
        self._steps += 1
        self._seconds += seconds
        self._audio_seconds += audio_seconds
        self._padding_shares += padding_share or 0
        self._phase_seconds.update(phase_seconds)
        window = min(self._steps, _LOSS_SMOOTHING_STEPS)
        self._smoothed_loss += (loss - self._smoothed_loss) / window
        for name in self._smoothed_parts.keys() - parts.keys():
            del self._smoothed_parts[name]
        for name, value in parts.items():
            if math.isfinite(value):
                smoothed = self._smoothed_parts.get(name, value)
                self._smoothed_parts[name] = smoothed + (value - smoothed) / window

        line = self._status_line(step, now)
        self._bar.update(self._task, completed=step, description=line)
        is_line_due = is_first_step or now - self._last_line_at > _LINE_EVERY_SECONDS
        if is_line_due and not self._draws_bar:
            self._last_line_at = now
            say(line)

    def show_validation(self, step: int) -> None:
        """Have the bar say, until the next step, why it stands still."""
        self._bar.update(self._task, description=f"step {step}/{self._total_steps}  validating")

    def print_time_by_phase(self) -> None:
        """Print how the time of a mean step divides among its phases, and the share of padding."""
        if not self._steps:
            return
        seconds = self._phase_seconds
        phases = [phase for phase in PHASES if seconds[phase] or GRAPH_PHASE not in seconds]
        shares = [f"{phase} {seconds[phase] / self._seconds:.1%}" for phase in phases]
        if GRAPH_PHASE in self._phase_seconds:
            graph_share = self._phase_seconds[GRAPH_PHASE] / self._seconds
            shares.insert(0, f"forward and backward in CUDA graphs {graph_share:.1%}")
        message = f"A step took {1000 * self._seconds / self._steps:.0f} ms: {', '.join(shares)}."
        if self._padding_shares:
            message += f" Padding was {self._padding_shares / self._steps:.0%} of the batches."
        say(message)

    def _status_line(self, step: int, now: float) -> str:
        # By the clock, so that the estimate includes validation.
        seconds_per_step = (now - self._started_at) / self._steps
        seconds_left = min(seconds_per_step * (self._total_steps - step), _MAX_SECONDS_LEFT)
        start = f"step {step}/{self._total_steps}  loss {self._smoothed_loss:.3f}"
        end = (
            f"  {self._audio_seconds / self._seconds:.0f} s of audio/s  "
            f"{datetime.timedelta(seconds=round(seconds_left))} left"
        )
        return start + self._parts_within(room_taken=len(start + end)) + end

    def _parts_within(self, room_taken: int) -> str:
        """List as many of the loss's parts as the line has room for."""
        if not self._smoothed_parts:
            return ""
        columns = _LOG_LINE_COLUMNS
        if self._draws_bar:
            columns = shutil.get_terminal_size().columns - _LEAST_BAR_COLUMNS
        listed = [f"{printable(name)} {value:.3g}" for name, value in self._smoothed_parts.items()]
        for count in range(len(listed), 0, -1):
            text = f" ({', '.join(listed[:count])})"
            if room_taken + len(text) <= columns:
                return text
        return ""
