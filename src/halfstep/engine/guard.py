"""Noticing that a run has gone bad over many steps, and then rolling back or stopping."""

from dataclasses import dataclass

from halfstep.engine.healing import Outcome
from halfstep.engine.run import Run
from halfstep.engine.state import LossHistory
from halfstep.engine.verdicts import Anchor, Judge
from halfstep.report.journal import Event
from halfstep.runtime.errors import Diverged, TrainingError

MAX_SKIPS_IN_A_ROW = 25
SKIP_WINDOW = 200
"""More than half of this many batches skipped also ends the run."""
EXPLODED_STEPS = 20


@dataclass
class Guard:
    """Inside the engine, ``Diverged`` carries a bare reason. ``recover`` makes it a message."""

    run: Run
    max_rollbacks: int
    anchor: Anchor | None = None

    def before_step(self) -> None:
        state = self.run.state
        if self.max_rollbacks and not state.calm_saves:
            self.run.save(wait=False)  # a rollback needs somewhere to go back to
        if state.losses.streak >= EXPLODED_STEPS:
            self._blame_the_weights()
            if not any(self.run.world.gather(self.anchor is not None)):  # as after a resume
                raise Diverged(f"the loss has stayed exploded for {state.losses.streak} steps")
            state.losses = LossHistory(healthy_step=state.step)  # the data has got harder

    def _blame_the_weights(self) -> None:
        """Raise if a batch that trained well before now scores badly too."""
        runner, state = self.run.runner, self.run.state
        with runner.transaction(state.step_seed):
            mine = Judge(runner, state.losses, self.anchor, []).divergence(state.choices)
        if reason := next(filter(None, self.run.world.gather(mine)), None):
            raise Diverged(reason)

    def applied(self, loss: float, outcome: Outcome) -> None:
        state = self.run.state
        state.losses.add(state.step, loss)
        if not state.losses.streak and outcome.attempt.count:
            self.anchor = Anchor(outcome.pieces, outcome.attempt.loss)
        state.skips = [*state.skips, False][-SKIP_WINDOW:] if any(state.skips) else []

    def skipped(self, why: Event) -> None:
        state = self.run.state
        skips = state.skips = [*state.skips, True][-SKIP_WINDOW:]
        if sum(skips[-MAX_SKIPS_IN_A_ROW:]) == MAX_SKIPS_IN_A_ROW:
            reason = f"{MAX_SKIPS_IN_A_ROW} batches in a row could not be trained on"
        elif sum(skips) > SKIP_WINDOW / 2:
            reason = f"{sum(skips)} of the last {len(skips)} batches could not be trained on"
        else:
            return
        if why.kind == "divergence":
            raise Diverged(f"{reason}, as the loss is not finite")
        message = f"Stopped, since {reason}. The last: {why.message}{self._last_good()}"
        raise TrainingError(self.run.note(state.step + 1, "stop", message))

    def ends_well(self) -> bool:
        """Whether the run may end here. If not, it has been rolled back."""
        try:
            if self.run.state.losses.streak or not self.run.runner.weights_are_finite():
                self._blame_the_weights()
        except Diverged as reason:
            self.recover(str(reason))
            return False
        return True

    def _last_good(self) -> str:
        keeper, step = self.run.keeper, self.run.state.last_good_checkpoint()
        if keeper is None or step is None:
            return ""
        keeper.finish()
        return f" The last good checkpoint is {keeper.store.path(step)}."

    def recover(self, reason: str) -> Event:
        """Go back to the last good checkpoint at half the rate if that is allowed, or raise."""
        run, old = self.run, self.run.state
        target = old.last_good_checkpoint()
        if run.keeper is None or target is None or old.rollbacks >= self.max_rollbacks:
            message = (
                f"Training diverged: {reason}. Lower the learning rate, warm it up for longer, "
                f"or allow rollbacks.{self._last_good()}"
            )
            raise Diverged(run.note(old.step + 1, "divergence", message)) from None
        run.state, self.anchor = run.keeper.roll_back(target), None
        run.state.rollbacks, run.state.rates = old.rollbacks + 1, old.rates
        run.state.rate_factors = [factor / 2 for factor in old.rate_factors]
        message = (
            f"Training diverged ({reason}), so it was rolled back to step {target} at half the "
            f"learning rate, which is rollback {run.state.rollbacks} of {self.max_rollbacks}."
        )
        event = run.tell(old.step + 1, "divergence", message, {"rolled_back_to": target})
        run.save(wait=False)
        return event
