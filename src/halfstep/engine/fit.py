"""The training loop of every recipe."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, NamedTuple

from halfstep.data.batching.plan import steps_per_epoch
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.engine.run.selection import has_stalled, keep_best
from halfstep.engine.run.validation import Validator
from halfstep.engine.stepper import Stepper
from halfstep.logs.board import Board
from halfstep.logs.journal import scores_before_training
from halfstep.logs.progress import Progress
from halfstep.report.live import LiveReport
from halfstep.report.summary import Summary
from halfstep.runtime import distributed
from halfstep.runtime.system.console import is_main_process, say

_VALIDATION_INTERVAL_LIMITS = (50, 2000)
"""A run validates once an epoch, but with no fewer and no more steps than these in between."""

_MAX_DEFAULT_WORKERS = 4


class _RunPlan(NamedTuple):
    """How long a run is, and how often it validates."""

    batch_seconds: float
    epochs: int | None
    total_steps: int
    validate_every_steps: int
    may_stop_early: bool


def fit(recipe: Recipe, options: RunOptions, on_start: Callable[[], None]) -> dict[str, float]:
    """Start or resume the run in ``options.out``, and return its best model's validation scores.

    ``on_start`` is called once nothing can refuse the run any more.
    """
    run_dir = options.out
    assert run_dir is not None
    plan = _plan(recipe, options)
    stepper = _make_stepper(recipe, options, plan.total_steps)

    def stops_early() -> bool:
        return plan.may_stop_early and has_stalled(stepper.scores, plan.total_steps)

    with stepper:
        batches = stepper.batches(
            recipe.data,
            batch_seconds=plan.batch_seconds,
            steps=options.steps,
            epochs=plan.epochs,
            max_duration=options.max_duration,
            workers=_default_workers(recipe) if options.workers is None else options.workers,
            save_every_steps=options.save_every_steps,
            save_every_seconds=options.save_every_seconds,
            until=stops_early,
        )
        on_start()
        writable_dir = run_dir if is_main_process() else None
        with LiveReport(writable_dir, _summary(recipe, plan.total_steps)) as page:
            board = Board(writable_dir, stepper.steps)
            validator = Validator(recipe, stepper, board, page, plan.total_steps)
            # COLLECTIVE always. Only rank 0 is sure to see the log.
            before = distributed.current().all_gather(scores_before_training(run_dir))[0]
            if recipe.scores_first and stepper.steps == 0 and not before:
                before = validator.validate_and_log()

            with (
                closing(board),
                closing(batches),
                Progress(stepper.steps, plan.total_steps) as progress,
            ):
                _train(batches, plan, validator, progress)
            progress.print_time_by_phase()
            if stops_early():
                say(f"Stopped early at step {stepper.steps}: validation has stopped improving.")

            with page.validating():
                after = keep_best(recipe, run_dir, stepper.scores)
            page.finish(after, early=stops_early())

    if before and after and after[recipe.objective] > before[recipe.objective]:
        say("The model validates worse than before training. Try a lower --lr, or more data.")
    return after | {f"{name}_before": value for name, value in before.items()}


def _train(
    batches: Iterable[tuple[Any, ...]], plan: _RunPlan, validator: Validator, progress: Progress
) -> None:
    """Step through the batches, validating on the way and at the end."""
    recipe = validator.recipe
    stepper = validator.stepper
    for micro_batches in batches:
        if recipe.prepare:
            recipe.prepare(recipe.model, stepper.steps, plan.total_steps)
        report = stepper.step(*micro_batches)
        if report.applied:
            figures = {"loss": report.loss, "lr": report.lr, "grad_norm": report.grad_norm}
            validator.board.add_scalars(report.step, "train", figures)
            progress.update(
                report.step,
                report.loss,
                report.audio_seconds,
                report.step_seconds,
                report.phase_seconds,
                report.padding_share,
            )
            if report.step % plan.validate_every_steps == 0 or report.step == plan.total_steps:
                validator.validate_and_save()
        validator.page.after_step(report.padding_share)

    validated_steps = [step for step, _ in stepper.scores]
    if stepper.steps not in validated_steps:  # skipped batches have shortened the epochs
        validator.validate_and_save(wait=True)


def _plan(recipe: Recipe, options: RunOptions) -> _RunPlan:
    batch_seconds = options.batch_seconds or recipe.batch_seconds
    epoch_steps = steps_per_epoch(recipe.data.lengths, batch_seconds)
    length_is_given = bool(options.steps or options.epochs)
    epochs = options.epochs if length_is_given else recipe.epochs

    step_limits = []
    if options.steps:
        step_limits.append(options.steps)
    if epochs:
        step_limits.append(epochs * epoch_steps)
    fewest_steps, most_steps = _VALIDATION_INTERVAL_LIMITS
    interval = max(epoch_steps, fewest_steps, recipe.validate_every_steps or 0)
    return _RunPlan(
        batch_seconds=batch_seconds,
        epochs=epochs,
        total_steps=min(step_limits),
        validate_every_steps=min(interval, most_steps),
        may_stop_early=not length_is_given,
    )


def _make_stepper(recipe: Recipe, options: RunOptions, total_steps: int) -> Stepper:
    return Stepper(
        recipe.model,
        recipe.optimizer,
        recipe.loss,
        precision=options.precision or "auto",
        scheduler=lambda step: recipe.schedule(step, total_steps),
        clip_norm=recipe.clip_norm,
        run_dir=options.out,
        split=recipe.split,
        seed=options.seed,
        memory_limit=options.memory_limit,
        activation_checkpointing=options.activation_checkpointing,
        rollbacks=options.rollbacks,
        deterministic=options.deterministic,
        accept_changes=options.accept_changes,
        fixed_shapes=recipe.fixed_shapes,
    )


def _summary(recipe: Recipe, total_steps: int) -> Summary:
    trained = (parameter for parameter in recipe.model.parameters() if parameter.requires_grad)
    return Summary(
        total_steps=total_steps,
        objective=recipe.objective,
        parameters=sum(parameter.numel() for parameter in trained),
        utterances=len(recipe.data.lengths),
        audio_seconds=float(recipe.data.lengths.sum()),
    )


def _default_workers(recipe: Recipe) -> int:
    if recipe.device.type == "cuda":
        return min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS)
    # On a CPU one is enough, and it is worth having only where forking starts it at no cost.
    default_start_method = multiprocessing.get_all_start_methods()[0]
    return 1 if default_start_method == "fork" else 0
