"""Validating while a run goes on: logging the scores, showing the samples, raising alarms."""

from dataclasses import dataclass

from halfstep.engine.recipe import Recipe
from halfstep.engine.run.selection import evaluating, validate
from halfstep.engine.stepper import Stepper
from halfstep.logs.board import Board
from halfstep.report.live import LiveReport
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import is_first_process, say


@dataclass(frozen=True)
class Validation:
    recipe: Recipe
    stepper: Stepper
    board: Board
    page: LiveReport
    total_steps: int

    def logged(self) -> dict[str, float]:
        recipe, step = self.recipe, self.stepper.steps
        with self.page.validating():
            if scores := validate(recipe):
                self.stepper.log({f"valid_{name}": value for name, value in scores.items()})
                self.board.add(step, "valid", scores)
                rates = (f"{name} {v:.4g}" for name, v in scores.items() if isinstance(v, float))
                say(f"Step {step}: validation {', '.join(rates)}")
            if recipe.illustrate and is_first_process():
                with evaluating(recipe):
                    self.board.show(step, recipe.illustrate(recipe.model))
        return scores

    def saved(self, wait: bool = False) -> None:
        """Validate, and keep a checkpoint with its score."""
        recipe, stepper = self.recipe, self.stepper
        if scores := self.logged():
            if recipe.alarm and (alarm := recipe.alarm(scores, stepper.steps, self.total_steps)):
                stepper.warn("alarm", alarm)
            stepper.save(scores[recipe.objective], wait)
        hardware.return_freed_memory()
