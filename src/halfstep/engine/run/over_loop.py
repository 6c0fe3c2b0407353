"""The loop of ``Stepper.over``. Collective calls are marked as in ``step/transaction.py``."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch

from halfstep.data.batching import collated
from halfstep.engine.events import PendingEvent
from halfstep.engine.loaders.cursor import Cursor
from halfstep.engine.loaders.reader import Read
from halfstep.engine.loaders.streamed import is_one_shot
from halfstep.engine.recovery.divergence import DivergenceGuard
from halfstep.engine.run import folder_users
from halfstep.engine.run.batch_loop import BatchLoop, LoopSettings
from halfstep.engine.run.between_calls import BetweenCalls, Call
from halfstep.engine.run.context import Run
from halfstep.engine.run.place import Place
from halfstep.engine.run.state import Position, State
from halfstep.engine.run.unkept import weights_digest
from halfstep.runtime import seeding
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say, warn

_MAX_BATCHES_BEFORE_A_SIGNAL = 256
"""A signal waits for the next step, unless the loop takes this many batches without one."""
_NO_BATCH = (
    "The loader gave no batch in epoch {epoch}. It is empty, or can be iterated only once: pass a "
    "DataLoader or a list, or a new iterator for each epoch."
)
_TWO_LOOPS = (
    "This loop of over() cannot go on, since one over another loader has begun. A run has one "
    "place in its data. Iterate a validation loader by itself, and give several training "
    "loaders to one over(), as one iterable."
)
_NO_STEP = PendingEvent(
    "idle_epoch",
    "over() has given batches that no step has followed, and they count as trained. So later "
    "calls give fewer. Iterate a validation loader by itself, without over().",
)
_ONLY_AN_EPOCHS_END = PendingEvent(
    "idle_epoch",
    "over() has given no batch: the loop before was left at its epoch's last batch, and this call "
    "has only ended that epoch. Give epochs= or steps=, or let each loop run to its end.",
)
_UNEQUAL_LOADERS = PendingEvent(
    "unequal_loaders",
    "The processes' loaders differ in length. Until the epoch ends, one that has run out is given "
    "an earlier batch again, which step() leaves out.",
)


class _Handed(NamedTuple):
    """A batch that the loop has been given."""

    batch: Any
    is_filler: bool
    """This process has run out of batches before the others, so it is not to be trained on."""


class _SavePoint(NamedTuple):
    """Where the run stood when it was last saved or loaded."""

    step: int
    position: Position


@dataclass
class _Progress:
    """What one call of ``over`` has come to."""

    loader: object = None
    starts_an_epoch: bool = False
    batches: int = 0
    steps: int = 0
    """With those after its end, until the next call."""


class OverLoop:
    """Hands a user's loader's batches to the user's loop, and looks after the run in between."""

    def __init__(self, run: Run, guard: DivergenceGuard, batch_loop: BatchLoop) -> None:
        self._run = run
        self._guard = guard
        self._batch_loop = batch_loop
        self._place = Place(run)
        self._calls = 0
        self._progress = _Progress()
        """That of the latest call."""
        self._has_ended = False
        """Whether the last call has reached its limit, and was not left by ``break``."""
        self._fillers: list[bool] = []
        """For each batch that was handed out since the last step, whether it is a filler."""
        self._last_batch: Read | None = None
        self._weights_when_left: int | None = None
        self._step_under_way: int | None = None
        """The step count before the step in progress. It stays if that step raises."""
        self.adopt()
        run.kept.call_before_saves(self._before_save)

    @property
    def is_in_use(self) -> bool:
        """Whether the program has called ``over``."""
        return self._calls > 0

    @property
    def completed_epochs(self) -> int:
        """The epochs that are over, with the code that follows each."""
        self._notice_rollback()
        epochs = self._run.state.epoch
        return epochs - 1 if self._between.holds_back_an_epoch else epochs

    def adopt(self) -> None:
        """Go on from the checkpoint or state dict that the run has just loaded."""
        record = self._run.kept.loop.get("calls", {})
        self._between = BetweenCalls(self._run, record)
        self._adopt_place()

    def forget(self) -> None:
        """Give up the place in the user's loader, since the run goes on with other data."""
        self._place.close()
        self._run.kept.loop = {}
        self._calls = 0
        self.adopt()

    def call_for(self, loader: object, settings: LoopSettings) -> Call:
        """Return the limits of a call, or raise if its arguments cannot work."""
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise UsageError(f"over() needs a loader or another iterable, not {loader!r}.")
        for name in ("epochs", "steps", "save_every_steps"):
            value = getattr(settings, name)
            if value is not None and not (isinstance(value, Real) and float(value) >= 0):
                raise UsageError(f"{name} must be a number from 0 up, or None, not {value!r}.")
        epochs = settings.epochs
        if epochs is None and settings.steps is None:
            epochs = self.completed_epochs + 1
            if epochs > 1 and not self._calls:
                say(f"over() has no limit, so it runs to the end of epoch {epochs}.")
        if is_one_shot(loader) and epochs is not None and epochs > self._run.state.epoch + 1:
            raise UsageError(
                f"A {type(loader).__name__} can be iterated only once, so it cannot last until "
                f"epoch {epochs}. Pass a DataLoader or a list, or a new one for each epoch."
            )
        return Call(epochs=epochs, steps=settings.steps)

    def iterate(
        self, loader: Iterable[Any], call: Call, settings: LoopSettings
    ) -> Generator[Any, None, None]:
        """Yield this process's batches, until the call's limit."""
        run = self._run
        self._notice_rollback()
        self._drop_leftover_batches()
        self._save_again_if_outdated()
        self._warn_of_batches_without_a_step()
        self._calls += 1
        self._place.compare_seeds()  # COLLECTIVE at the first call.
        self._between.begin(call)
        self._has_ended = False
        self._weights_when_left = None
        progress = _Progress(loader, starts_an_epoch=self._place.marked_position.index == 0)
        self._progress = progress
        try:
            with self._batch_loop.listening():  # COLLECTIVE after the first loop.
                has_more = True
                # COLLECTIVE if the state shows trouble. That may roll the run back.
                while not (
                    (call.is_done(run.state) or not has_more) and self._guard.check_before_ending()
                ):
                    has_more = yield from self._until_done(loader, call, settings)
                self._end()
                self._warn_of_an_empty_call(progress, settings)
        except GeneratorExit:  # as after ``break``
            self._leave()
            raise
        self._leave()

    def before_step(self, micro_batches: Sequence[Any]) -> Sequence[Any]:
        """Return what the loop has given to ``step``, without the fillers."""
        self._step_under_way = self._run.state.step
        self._progress.steps += 1
        if not any(self._fillers):
            return micro_batches
        if all(self._fillers):
            return ()
        if len(micro_batches) != len(self._fillers):  # the loop has joined or divided them
            return micro_batches
        pairs = zip(micro_batches, self._fillers, strict=True)
        return [batch for batch, is_filler in pairs if not is_filler]

    def after_step(self) -> None:
        """Take note that the batches so far have been used."""
        self._step_under_way = None
        self._notice_rollback()
        self._between.stop_catching_up()
        self._place.mark()
        self._fillers = []
        if self._weights_when_left is not None:
            self._weights_when_left = weights_digest(self._run.runner.model)

    def save(self, wait: bool) -> None:
        """Save for the user, who must not be repeating what the checkpoint has seen."""
        self._drop_leftover_batches()
        self._run.save(wait)
        if self.is_in_use and (not self._fillers or self._step_under_way is not None):
            self._between.note_save()

    @property
    def is_repeating(self) -> bool:
        """Whether a resumed program is going through calls from before the checkpoint."""
        return self._between.is_repeating

    def before_state_dict(self) -> None:
        """Bring the record up to date, without a collective call."""
        self._catch_up_with_the_step()
        self._drop_leftover_batches()
        self._write_record(self._place.own_record())

    def save_at_a_clean_exit(self) -> None:
        """Save what has happened since the last checkpoint, unless the weights were replaced."""
        run = self._run
        if not run.checkpoints or not self.is_in_use or self._between.is_repeating:
            return
        has_left_the_job = run.world.size > 1 and not torch.distributed.is_initialized()
        if has_left_the_job or self._step_under_way is not None:
            return
        has_trained = run.state.step != self._saved.step
        has_changed_objects = run.world.size == 1 and self._between.changed_since_the_end()
        if not (has_trained or has_changed_objects):
            return
        if folder_users.is_superseded(run.checkpoints):
            warn(
                "This Stepper is closed without saving, since another has saved in "
                f"{run.checkpoints.folder} meanwhile. To keep its steps, call save().",
                "not_saved",
            )
            return
        is_replaced = self._weights_when_left not in (None, weights_digest(run.runner.model))
        [votes] = run.world.all_reduce_sum([is_replaced])  # COLLECTIVE after new steps.
        if not votes:
            self.save(wait=True)  # COLLECTIVE

    def close(self) -> None:
        """End the loader's workers."""
        self._place.close()
        self._last_batch = None
        self._calls = 0

    def _until_done(
        self, loader: Iterable[Any], call: Call, settings: LoopSettings
    ) -> Generator[Any, None, bool]:
        """Yield until the limit or a rollback. Return false if the loader has ended for good."""
        run = self._run
        self._notice_rollback()
        state = run.state
        progress = self._progress
        self._fillers = []
        cursor = self._place.cursor_for(loader, is_first_call=self._calls == 1)  # COLLECTIVE
        while run.state is state and not call.is_done(state):
            handed = self._take(cursor)  # COLLECTIVE
            if handed is None:
                if not self._next_epoch(cursor, call):
                    return False
                continue
            state.index += 1
            self._fillers.append(handed.is_filler)
            # What the user's loop draws is then the same after a resume.
            self._reseed("loop", *state.position)
            progress.batches += 1
            yield handed.batch

            if self._progress.loader is not loader:
                raise UsageError(_TWO_LOOPS)
            self._save_again_if_outdated()
            if len(self._fillers) % _MAX_BATCHES_BEFORE_A_SIGNAL == 0:
                collated.forget()
                with run.timer.host("saving"):
                    self._batch_loop.save_or_stop_if_due(settings)  # COLLECTIVE
        if run.state is state and state.index and not self._fillers:
            [finished] = run.world.all_reduce_sum([cursor.is_at_the_end])  # COLLECTIVE
            if finished == run.world.size and self._take(cursor) is None:  # COLLECTIVE
                self._next_epoch(cursor, call)
        return True

    def _take(self, cursor: Cursor) -> _Handed | None:
        """Return this process's next batch, or ``None`` once no process has one."""
        run = self._run
        world = run.world
        read = None
        failure = None
        try:
            with run.timer.host("data"):
                read = cursor.take()
        except Exception as error:
            failure = error
        self._last_batch = read or self._last_batch
        votes = [
            read is not None,
            failure is not None,
            bool(cursor.warnings),
            self._last_batch is None,
        ]
        batches, failures, warnings, without_filler = world.all_reduce_sum(votes)  # COLLECTIVE
        if warnings:
            for of_one_rank in world.all_gather(cursor.warnings):  # COLLECTIVE
                for warning in of_one_rank:
                    run.warn_once(warning)
            cursor.warnings.clear()
        if failures:
            cursor.close()
            self._batch_loop.save_and_raise(failure)  # COLLECTIVE
        if not batches:
            return None
        if without_filler:
            self._last_batch = next(filter(None, world.all_gather(read)))  # COLLECTIVE
        if batches < world.size:
            run.warn_once(_UNEQUAL_LOADERS)
        handed = read or self._last_batch
        assert handed is not None
        return _Handed(handed.batch, is_filler=read is None)

    def _next_epoch(self, cursor: Cursor, call: Call) -> bool:
        """Leave an epoch that has ended. Return whether the loader may have another."""
        state = self._run.state
        if not state.index:
            self._batch_loop.save_and_raise(UsageError(_NO_BATCH.format(epoch=state.epoch + 1)))
        cursor.next_epoch()
        state.position = Position(state.epoch + 1, 0)
        if cursor.is_one_shot and not call.is_done(state):
            warn(f"The loader has ended at step {state.step}, and cannot start again.", "data_end")
            return False
        return True

    def _end(self) -> None:
        run = self._run
        self._has_ended = True
        self._between.end()
        if not self._fillers:
            self._place.mark()
        if not self._between.is_repeating:
            has_moved = self._saved != _SavePoint(run.state.step, self._place.marked_position)
            run.save(wait=True, only_if_new=not has_moved)  # COLLECTIVE if there is a run folder.
        self._batch_loop.save_or_stop_if_due(LoopSettings())  # COLLECTIVE
        self._reseed("after", run.state.step)

    def _warn_of_an_empty_call(self, progress: _Progress, settings: LoopSettings) -> None:
        has_limit = settings.epochs is not None or settings.steps is not None
        if not progress.batches and not has_limit and self._calls > 1:
            self._run.warn_once(_ONLY_AN_EPOCHS_END)

    def _warn_of_batches_without_a_step(self) -> None:
        """Say so if the call before has used up an epoch without training."""
        progress = self._progress
        has_given_an_epoch = self._has_ended and progress.starts_an_epoch and progress.batches > 0
        if has_given_an_epoch and not progress.steps:
            self._run.warn_once(_NO_STEP)

    def _leave(self) -> None:
        collated.forget()
        if self._run.checkpoints:
            self._weights_when_left = weights_digest(self._run.runner.model)

    def _drop_leftover_batches(self) -> None:
        """Count batches that no step has followed as used, once the program has moved on."""
        if self._has_ended:
            self._place.mark()
            self._fillers = []

    def _reseed(self, *keys: int | str) -> None:
        seeding.reseed(seeding.derive(self._place.seed, *keys), self._run.runner.device)

    def _notice_rollback(self) -> None:
        if self._run.state is not self._state:
            self._adopt_place()
            self._between.after_rollback()

    def _adopt_place(self) -> None:
        run = self._run
        self._state: State = run.state
        self._place.adopt(run.kept.loop.get("place", {}))
        self._fillers = []
        self._saved = _SavePoint(run.state.step, run.state.position)

    def _save_again_if_outdated(self) -> None:
        if self._between.is_save_outdated():  # COLLECTIVE if the program has just saved.
            self._run.save(wait=False)  # COLLECTIVE

    def _catch_up_with_the_step(self) -> None:
        """Allow for a save from inside a step: after its rollback, or by ``after_update``."""
        self._notice_rollback()
        if self._step_under_way is not None and self._run.state.step > self._step_under_way:
            self._place.mark()

    def _before_save(self) -> None:
        self._catch_up_with_the_step()
        self._write_record(self._place.record())  # COLLECTIVE if ``over`` has given a batch.
        self._saved = _SavePoint(self._run.state.step, self._place.marked_position)

    def _write_record(self, place: dict[str, Any]) -> None:
        self._run.kept.loop = {"place": place, "calls": self._between.record()} if place else {}
