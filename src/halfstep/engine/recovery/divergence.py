"""Noticing that a run has gone bad over many steps, and then rolling back or stopping."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from halfstep.engine.events import Details, DivergenceFound, PendingEvent
from halfstep.engine.recovery.fp32_checks import Anchor, check_weights
from halfstep.engine.run import resume
from halfstep.engine.run.context import Run
from halfstep.engine.step.training_pass import TrainingPass
from halfstep.logs.journal import Event
from halfstep.runtime.errors import Diverged, TrainingError

MAX_SKIPS_IN_A_ROW = 25
SKIP_WINDOW = 200
"""More than half of this many batches skipped also ends the run."""
EXPLODED_STEPS = 20
"""The weights are checked after this many exploded losses in a row, or half on shuffled data."""

_SHARE_THAT_COUNTS_AS_A_SKIP = 0.5
"""A step that had to leave out more than this share of its examples counts as skipped."""


@dataclass
class DivergenceGuard:
    """Watches the loss and the skipped batches, and ends or rolls back a run that has gone bad.

    Only ``anchor`` differs among the processes, and it only ever goes into a gather. So they all
    take the same branches here.
    """

    run: Run
    max_rollbacks: int
    anchor: Anchor | None = None
    _skip_reason: PendingEvent | None = None
    """Why the last batch was skipped, if it was."""

    def before_step(self) -> None:
        """Make sure that a rollback is possible, and raise if the run should not go on."""
        state = self.run.state
        if self.max_rollbacks and not state.calm_saves:
            self.run.save(wait=False)  # COLLECTIVE. A rollback needs somewhere to go back to.
        if self._skip_reason:
            self._stop_if_too_many_skips()

        patience = EXPLODED_STEPS / 2 if state.losses.shuffled else EXPLODED_STEPS
        streak = state.losses.streak
        if streak >= patience:
            self._raise_if_weights_are_ruined()
            has_anchor = self.run.world.all_gather(self.anchor is not None)  # COLLECTIVE
            if not any(has_anchor):  # as after a resume: nothing can clear the weights
                reason = f"the loss has stayed exploded for {streak} steps"
                raise DivergenceFound(reason, exploded_steps=streak)
            # The weights are sound, so the data has got harder.
            state.losses = state.losses.begun_again_at(state.step)

    def forget(self) -> None:
        """Drop what is known of recent batches, since the weights have been replaced."""
        self.anchor = None
        self._skip_reason = None

    def record_update(
        self, losses: Sequence[float], passes: Sequence[TrainingPass], events: list[PendingEvent]
    ) -> None:
        """Take note of an applied step, given the loss and the pass of each objective."""
        state = self.run.state
        history = state.losses
        history.add(state.step, history.combined(losses))
        own_losses = [each.attempt.loss for each in passes if each.attempt.count]
        if not history.streak and own_losses:
            self.anchor = Anchor(passes[-1].micro_batches, history.combined(own_losses))

        self._skip_reason = None
        for event in events:
            if event.details.get("share", 0) > _SHARE_THAT_COUNTS_AS_A_SKIP:
                self._skip_reason = event
        was_skipped = self._skip_reason is not None
        if was_skipped or any(state.skips):
            state.skips = [*state.skips, was_skipped][-SKIP_WINDOW:]
        else:
            state.skips = []

    def record_skip(self, reason: PendingEvent) -> None:
        """Take note of a skipped batch, and raise if there have been too many."""
        state = self.run.state
        state.skips = [*state.skips, True][-SKIP_WINDOW:]
        self._skip_reason = reason
        self._stop_if_too_many_skips()

    def check_before_ending(self) -> bool:
        """Return true if the run may end here, and false if it has been rolled back. Or raise."""
        state = self.run.state
        try:
            if self._last_skip_points_to_divergence():
                self._give_up("the last batch could not be trained on", skipped=1, out_of=1)
            skipped = sum(state.skips)
            if skipped > state.step:
                reason = "most batches could not be trained on"
                self._give_up(reason, skipped=skipped, out_of=skipped + state.step)
            if state.losses.streak or not self.run.runner.trainable.weights_are_finite():
                self._raise_if_weights_are_ruined()
        except Diverged as divergence:
            self.roll_back_or_raise(divergence)
            return False
        return True

    def roll_back_or_raise(self, divergence: Diverged) -> Event:
        """Go back to the last good checkpoint at half the learning rate, if that is allowed.

        Raises:
            Diverged: There is no such checkpoint, or no rollback is left.
        """
        run = self.run
        failed_step = run.state.step + 1
        rollback = run.state.rollbacks + 1
        figures = divergence.details if isinstance(divergence, DivergenceFound) else {}
        details: Details = {"reason": str(divergence), **figures}

        checkpoints = run.checkpoints
        target = checkpoints.last_good_step(run.state) if checkpoints else None  # COLLECTIVE
        if checkpoints is None or target is None or rollback > self.max_rollbacks:
            message = (
                f"Training diverged: {divergence}. Lower the learning rate, warm it up for longer, "
                "or allow rollbacks."
            )
            raise Diverged(
                self._log_fatal("divergence", message, details | {"fatal": True})
            ) from None

        restored = checkpoints.roll_back(target)  # COLLECTIVE
        # It may be from before a resume with other settings, or on other validation data.
        run.requested.apply_to(restored)
        restored.scores = [(step, score) for step, score in run.state.scores if step <= target]
        restored.rollbacks = rollback
        resume.adopt_state(run, restored)
        self.forget()
        message = (
            f"Training diverged ({divergence}), so it was rolled back to step {target} at half the "
            f"learning rate, which is rollback {rollback} of {self.max_rollbacks}."
        )
        details |= {
            "fatal": False,
            "rolled_back_to": target,
            "rollback": rollback,
            "max_rollbacks": self.max_rollbacks,
        }
        event = run.log_event(failed_step, PendingEvent("divergence", message, details))
        run.save(wait=False)  # COLLECTIVE
        return event

    def _raise_if_weights_are_ruined(self) -> None:
        """Raise on all processes if, on any, a batch that trained well before scores badly."""
        runner = self.run.runner
        state = self.run.state
        with runner.transaction(state.step_seed):
            check = check_weights(runner, state.losses, self.anchor, state.pass_config)
        for divergence in self.run.world.all_gather(check.divergence):  # COLLECTIVE
            if divergence:
                raise divergence

    def _stop_if_too_many_skips(self) -> None:
        skips = self.run.state.skips
        if sum(skips[-MAX_SKIPS_IN_A_ROW:]) == MAX_SKIPS_IN_A_ROW:
            reason = f"{MAX_SKIPS_IN_A_ROW} batches in a row could not be trained on"
            self._give_up(reason, skipped=MAX_SKIPS_IN_A_ROW, out_of=MAX_SKIPS_IN_A_ROW)
        if sum(skips) > SKIP_WINDOW / 2:
            reason = f"{sum(skips)} of the last {len(skips)} batches could not be trained on"
            self._give_up(reason, skipped=sum(skips), out_of=len(skips))

    def _last_skip_points_to_divergence(self) -> bool:
        return self._skip_reason is not None and self._skip_reason.kind == "divergence"

    def _give_up(self, reason: str, *, skipped: int, out_of: int) -> NoReturn:
        details: Details = {"skipped": skipped, "out_of": out_of}
        if self._last_skip_points_to_divergence():
            raise DivergenceFound(f"{reason}, as the loss is not finite", **details)
        message = f"Stopped, since {reason}."
        if self._skip_reason:
            message += f" The last: {self._skip_reason.message}"
            details["last_skip"] = {"kind": self._skip_reason.kind, **self._skip_reason.details}
        raise TrainingError(self._log_fatal("stop", message, details))

    def _log_fatal(self, kind: str, message: str, details: Details) -> str:
        """Log why the run ends, with its last good checkpoint. Return the error's message."""
        checkpoint = self._last_good_checkpoint()
        if checkpoint:
            message += f" The last good checkpoint is {checkpoint}."
            details = details | {"last_good_checkpoint": str(checkpoint)}
        # Quietly, because whoever catches the error prints it.
        event = PendingEvent(kind, message, details)
        self.run.log_event(self.run.state.step + 1, event, quietly=True)
        return message

    def _last_good_checkpoint(self) -> Path | None:
        checkpoints = self.run.checkpoints
        if checkpoints is None:
            return None
        step = checkpoints.last_good_step(self.run.state)  # COLLECTIVE
        return None if step is None else checkpoints.store.path(step)
