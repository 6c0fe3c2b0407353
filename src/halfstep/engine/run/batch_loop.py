"""What happens between steps: loading, saving, stopping at a signal, and ending the run.

Collective calls are marked as in ``step/transaction.py``.
"""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from halfstep.engine.recovery.divergence import DivergenceGuard
from halfstep.engine.run.batch_source import BatchSource, LoadedStep
from halfstep.engine.run.context import Run
from halfstep.runtime import seeding
from halfstep.runtime.errors import Interrupted, TrainingError, first_line
from halfstep.runtime.system.console import say
from halfstep.runtime.system.signals import StopRequest, forget_stop_signal


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """When to end and when to save. The fields are those of ``Stepper.batches``."""

    steps: int | None = None
    epochs: int | None = None
    until: Callable[[], bool] | None = None
    save_every_steps: int | None = None
    save_every_seconds: float | None = None


class BatchLoop:
    """Hands a batch source's steps to the user's loop, and looks after the run in between."""

    def __init__(self, run: Run, guard: DivergenceGuard) -> None:
        self._run = run
        self._guard = guard
        self._handed_out: LoadedStep | None = None
        self._has_listened = False
        self.stop = StopRequest("save and stop" if run.checkpoints else "stop")
        """It outlives a loop, since a ``break`` may come between a signal and its answer."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the stop signals inside the block, and obey one that an earlier loop has left."""
        with self.stop.listening():
            if self._has_listened:
                self.save_or_stop_if_due(LoopSettings())  # COLLECTIVE
            self._has_listened = True
            yield

    def iterate(
        self, source: BatchSource, settings: LoopSettings
    ) -> Generator[tuple[Any, ...], None, None]:
        """Yield this process's micro-batches for each step, until the run ends."""
        with self.listening():  # COLLECTIVE after the first loop.
            # COLLECTIVE if the state shows trouble. That may roll the run back, so that it goes on.
            while not (self._is_done(settings) and self._guard.check_before_ending()):
                yield from self._until_done_or_rolled_back(source, settings)
            self._run.save(wait=True, only_if_new=True)  # COLLECTIVE if there is a run folder.
            # A signal may have come while the last checkpoint was being written.
            self.save_or_stop_if_due(LoopSettings())  # COLLECTIVE

    def take_handed_out(self) -> LoadedStep | None:
        """Return the step that was yielded last, unless it has been taken already."""
        loaded = self._handed_out
        self._handed_out = None
        return loaded

    def _until_done_or_rolled_back(
        self, source: BatchSource, settings: LoopSettings
    ) -> Iterator[tuple[Any, ...]]:
        run = self._run
        state = run.state
        source.check()
        # COLLECTIVE if the state has no micro-batch size or no precision yet.
        with closing(source.steps_from(state.position)) as steps:
            while run.state is state and not self._is_done(settings):
                loaded = self._next_step(steps)
                # What the user's loop draws is then the same after a resume.
                seed = seeding.derive(state.seed, "loop", *loaded.next_position, run.world.rank)
                seeding.reseed(seed, run.runner.device)

                self._handed_out = loaded
                yield loaded.micro_batches
                state.position = loaded.next_position  # also if the user's loop skipped the batch

                with run.timer.host("saving"):
                    self.save_or_stop_if_due(settings)

    def _next_step(self, steps: Iterator[LoadedStep]) -> LoadedStep:
        failure = None
        try:
            with self._run.timer.host("data"):
                loaded = next(steps)
        except Exception as error:
            failure = error
        # COLLECTIVE always.
        [failures] = self._run.world.all_reduce_sum([failure is not None])
        if failures:
            self.save_and_raise(failure)  # COLLECTIVE
        return loaded

    def _is_done(self, settings: LoopSettings) -> bool:
        if self._run.state.has_reached(epochs=settings.epochs, steps=settings.steps):
            return True
        if settings.until is None:
            return False
        # COLLECTIVE if ``until`` is given.
        [votes] = self._run.world.all_reduce_sum([settings.until()])
        return bool(votes)

    def save_and_raise(self, error: Exception | None) -> NoReturn:
        """End the run because loading has failed, on this process if ``error`` is given.

        All processes must call it. The steps so far are saved first.
        """
        run = self._run
        causes = run.world.all_gather(None if error is None else first_line(error))  # COLLECTIVE
        if run.checkpoints and run.state.step:
            run.save(wait=True, only_if_new=True)  # COLLECTIVE
            say(f"The next batch could not be loaded. The run is saved at step {run.state.step}.")
        if error is not None:
            raise error
        rank = next(rank for rank, cause in enumerate(causes) if cause is not None)
        raise TrainingError(f"Rank {rank} could not load its next batch: {causes[rank]}.")

    def save_or_stop_if_due(self, settings: LoopSettings) -> None:
        """Obey a stop signal, or start a save that is due. All processes must call it."""
        run = self._run
        self.stop.resume()  # a loop may go on after its Stepper was closed
        is_overdue = False
        if settings.save_every_seconds:
            is_overdue = time.monotonic() - run.last_save_time >= settings.save_every_seconds
        is_save_step = False
        if settings.save_every_steps:
            is_save_step = run.state.step % settings.save_every_steps == 0

        # Signals and clocks differ among processes, so they vote.
        # COLLECTIVE always.
        stop_votes, overdue_votes = run.world.all_reduce_sum([self.stop.number, is_overdue])
        if stop_votes:
            self._save_and_stop()  # COLLECTIVE
        elif overdue_votes or is_save_step:
            run.save(wait=False, only_if_new=True)  # COLLECTIVE
        elif run.checkpoints:
            run.checkpoints.finish(wait=False)

    def _save_and_stop(self) -> NoReturn:
        run = self._run
        interrupted = Interrupted(max(run.world.all_gather(self.stop.number)))  # COLLECTIVE
        run.save(wait=True, only_if_new=True)  # COLLECTIVE
        self.stop.take()
        self._stop(interrupted)

    def stop_if_saved(self, signal_number: int) -> None:
        """Obey a signal that no loop has answered, if that loses no step and leaves no rank."""
        run = self._run
        interrupted = Interrupted(signal_number)
        if run.world.size == 1 and run.checkpoints and run.checkpoints.saved_step == run.state.step:
            self._stop(interrupted)
        name = interrupted.signal.name
        say(f"The loop was left before it could obey {name}, so the program goes on.")

    def _stop(self, interrupted: Interrupted) -> NoReturn:
        run = self._run
        forget_stop_signal()
        saved = "; the run is saved, and the same command resumes it" if run.checkpoints else ""
        say(f"Stopped by {interrupted.signal.name} after step {run.state.step}{saved}.")
        raise interrupted
