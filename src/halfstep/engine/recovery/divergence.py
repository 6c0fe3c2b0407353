"""Noticing that a run has gone bad over many steps, and then rolling back or stopping."""

from dataclasses import dataclass
from typing import NoReturn

from halfstep.engine.recovery.retry import Outcome
from halfstep.engine.recovery.triage import Anchor, Note, Triage
from halfstep.engine.run.context import Run
from halfstep.engine.run.state import LossHistory
from halfstep.logs.journal import Event
from halfstep.runtime.errors import Diverged, TrainingError

MAX_SKIPS_IN_A_ROW = 25
SKIP_WINDOW = 200
"""More than half of this many batches skipped also ends the run."""
EXPLODED_STEPS = 20
"""Half as many will do on shuffled data."""


@dataclass
class DivergenceGuard:
    """Inside the engine, ``Diverged`` carries a bare reason. ``recover`` makes it a message."""

    run: Run
    max_rollbacks: int
    anchor: Anchor | None = None
    _why: Note | None = None
    """Why the last batch was lost, if it was."""

    def before_step(self) -> None:
        state = self.run.state
        if self.max_rollbacks and not state.calm_saves:
            self.run.save(wait=False)  # a rollback needs somewhere to go back to
        if self._why:
            self._bound_skips()
        if state.losses.streak >= EXPLODED_STEPS / (2 if state.losses.shuffled else 1):
            self._blame_the_weights()
            if not any(self.run.world.gather(self.anchor is not None)):  # as after a resume
                raise Diverged(f"the loss has stayed exploded for {state.losses.streak} steps")
            # The data has got harder.
            state.losses = LossHistory(healthy_step=state.step, shuffled=state.losses.shuffled)

    def _blame_the_weights(self) -> None:
        """Raise if a batch that trained well before now scores badly too."""
        runner, state = self.run.runner, self.run.state
        with runner.transaction(state.step_seed):
            mine = Triage(runner, state.losses, self.anchor, []).divergence(state.choices)
        if reason := next(filter(None, self.run.world.gather(mine)), None):
            raise Diverged(reason)

    def applied(self, loss: float, outcome: Outcome) -> None:
        state = self.run.state
        state.losses.add(state.step, loss)
        if not state.losses.streak and outcome.attempt.count:
            self.anchor = Anchor(outcome.pieces, outcome.attempt.loss)
        # A step that had to drop most of its examples counts as skipped.
        losses = [note for note in outcome.notes if note[2].get("share", 0) > 0.5]
        self._why = losses[-1] if losses else None
        if losses or any(state.skips):
            state.skips = [*state.skips, bool(losses)][-SKIP_WINDOW:]
        else:
            state.skips = []

    def skipped(self, why: Note) -> None:
        self.run.state.skips, self._why = [*self.run.state.skips, True][-SKIP_WINDOW:], why
        self._bound_skips()

    def _bound_skips(self) -> None:
        skips = self.run.state.skips
        if sum(skips[-MAX_SKIPS_IN_A_ROW:]) == MAX_SKIPS_IN_A_ROW:
            self._give_up(f"{MAX_SKIPS_IN_A_ROW} batches in a row could not be trained on")
        if sum(skips) > SKIP_WINDOW / 2:
            self._give_up(f"{sum(skips)} of the last {len(skips)} batches could not be trained on")

    def _give_up(self, reason: str) -> NoReturn:
        if self._why and self._why[0] == "divergence":
            raise Diverged(f"{reason}, as the loss is not finite")
        last = f" The last: {self._why[1]}" if self._why else ""
        message = f"Stopped, since {reason}.{last}{self._last_good()}"
        raise TrainingError(self.run.note(self.run.state.step + 1, "stop", message))

    def ends_well(self) -> bool:
        """Whether the run may end here. If not, it has been rolled back."""
        state = self.run.state
        try:
            if self._why and self._why[0] == "divergence":
                self._give_up("the last batch could not be trained on")
            if sum(state.skips) > state.step:
                self._give_up("most batches could not be trained on")
            if state.losses.streak or not self.run.runner.weights_are_finite():
                self._blame_the_weights()
        except Diverged as reason:
            self.recover(str(reason))
            return False
        return True

    def _last_good(self) -> str:
        keeper = self.run.keeper
        if keeper is None or (step := keeper.last_good(self.run.state)) is None:
            return ""
        return f" The last good checkpoint is {keeper.store.path(step)}."

    def recover(self, reason: str) -> Event:
        """Go back to the last good checkpoint at half the rate if that is allowed, or raise."""
        run, old = self.run, self.run.state
        target = run.keeper.last_good(old) if run.keeper else None
        if run.keeper is None or target is None or old.rollbacks >= self.max_rollbacks:
            message = (
                f"Training diverged: {reason}. Lower the learning rate, warm it up for longer, "
                f"or allow rollbacks.{self._last_good()}"
            )
            raise Diverged(run.note(old.step + 1, "divergence", message, {"fatal": True})) from None
        run.state, self.anchor, self._why = run.keeper.roll_back(target), None, None
        run.state.rollbacks = old.rollbacks + 1
        message = (
            f"Training diverged ({reason}), so it was rolled back to step {target} at half the "
            f"learning rate, which is rollback {run.state.rollbacks} of {self.max_rollbacks}."
        )
        details = {"rolled_back_to": target, "fatal": False}
        event = run.tell(old.step + 1, "divergence", message, details)
        run.save(wait=False)
        return event
