"""Validating while a run goes on: logging the scores, showing the samples, raising alarms."""

from contextlib import nullcontext
from dataclasses import dataclass, field

from halfstep.engine.events import PendingEvent
from halfstep.engine.recipe import Recipe
from halfstep.engine.run.selection import illustrate, validate, with_penalty
from halfstep.engine.stepper import Stepper
from halfstep.logs.board import Board
from halfstep.logs.journal import VALID_PREFIX
from halfstep.precision.formats import FP32, Numerics
from halfstep.report.live import LiveReport
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import is_main_process, say


@dataclass(frozen=True)
class Validator:
    """Validates the model at the current step. All processes must call its methods together."""

    recipe: Recipe
    stepper: Stepper
    board: Board
    page: LiveReport
    total_steps: int
    precision: str | None = None
    """``--valid-precision``. Runs that store none validate in fp32."""
    before: dict[str, float] = field(default_factory=dict)
    """The scores of the starting model, if it has been validated."""
    _scored: dict[int, tuple[Numerics, dict[str, float]]] = field(default_factory=dict, init=False)

    @property
    def known_scores(self) -> dict[int, dict[str, float]]:
        """By step, the checkpoints' scores that a validation now would only repeat.

        Those of an earlier start are not among them: its data, flags or code may have differed.
        """
        current = self.numerics
        return {
            step: scores for step, (numerics, scores) in self._scored.items() if numerics == current
        }

    @property
    def numerics(self) -> Numerics:
        """What validation computes in at this step."""
        precision = self.precision or "fp32"
        if precision == "auto":
            is_gpu = self.recipe.device.type == "cuda"
            precision = self.stepper.precision if is_gpu else "fp32"
        if precision in ("auto", "fp32"):  # the trial has yet to choose
            return FP32
        return Numerics(precision, self.stepper.pinned)

    @property
    def is_ranked(self) -> bool:
        """Whether this step's model may become the run's best."""
        unranked_steps = self.recipe.unranked_steps
        return unranked_steps is None or self.stepper.steps > unranked_steps(self.total_steps)

    def validate_and_log(self) -> dict[str, float]:
        """Log the scores and the recipe's samples. Return the scores, which may be none."""
        recipe = self.recipe
        step = self.stepper.steps
        average = self.stepper._run.kept.average
        with self.page.validating(), average.in_the_model() if average else nullcontext():
            scores = with_penalty(recipe, validate(recipe, self.numerics), self.before)
            if scores:
                self.stepper.log({VALID_PREFIX + name: value for name, value in scores.items()})
                self.board.add_scalars(step, "valid", scores)
                say(f"Step {step}: validation {_list_scores(scores)}")
            if recipe.illustrate and is_main_process():
                self.board.add_samples(step, illustrate(recipe))
        return scores

    def validate_and_save(self, wait: bool = False) -> None:
        """Validate, check the recipe's alarm, and save a checkpoint with its score."""
        scores = self.validate_and_log()
        if scores:
            self._scored[self.stepper.steps] = (self.numerics, scores)
            self._check_alarm(scores)
            self.stepper.save(scores[self.recipe.objective] if self.is_ranked else None, wait)
        hardware.return_freed_memory()

    def _check_alarm(self, scores: dict[str, float]) -> None:
        if self.recipe.alarm is None:
            return
        message = self.recipe.alarm(scores, self.stepper.steps, self.total_steps)
        if message:
            # As ``Stepper.warn`` would, but with the figures behind the message.
            self.stepper._run.warn_once(PendingEvent("alarm", message, {"scores": scores}))


def _list_scores(scores: dict[str, float]) -> str:
    """Format the scores for the terminal. Counts, which are integers, are left to the log."""
    return ", ".join(
        f"{name} {value:.4g}" for name, value in scores.items() if isinstance(value, float)
    )
