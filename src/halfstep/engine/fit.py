"""The training loop of every recipe."""

import multiprocessing
import os
from collections.abc import Callable
from contextlib import ExitStack, closing

from halfstep.data.batching.plan import steps_per_epoch
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.engine.run.selection import has_stalled, keep_best
from halfstep.engine.run.validation import Validation
from halfstep.engine.stepper import Stepper
from halfstep.logs.board import Board
from halfstep.logs.journal import scores_before_training
from halfstep.logs.progress import Progress
from halfstep.report.live import LiveReport
from halfstep.report.summary import Summary
from halfstep.runtime import distributed
from halfstep.runtime.system.console import is_first_process, say

_VALIDATE_WITHIN_STEPS = (50, 2000)


def fit(recipe: Recipe, options: RunOptions, on_start: Callable[[], None]) -> dict[str, float]:
    """Start or resume the run in ``options.out``, and give its best model's validation scores.

    ``on_start`` is called once nothing can refuse the run any more.
    """
    assert options.out is not None
    batch_seconds = options.batch_seconds or recipe.batch_seconds
    per_epoch = steps_per_epoch(recipe.data.lengths, batch_seconds)
    stops_early = not (options.steps or options.epochs)
    epochs = recipe.epochs if stops_early else options.epochs
    total = min(filter(None, (options.steps, epochs and epochs * per_epoch)))
    fewest, most = _VALIDATE_WITHIN_STEPS
    interval = min(max(per_epoch, fewest, recipe.validate_every_steps or 0), most)

    stepper = _stepper(recipe, options, total)

    def stalled() -> bool:
        return stops_early and has_stalled(stepper.scores, total)

    with stepper, ExitStack() as until_the_end:
        batches = stepper.batches(
            recipe.data,
            batch_seconds=batch_seconds,
            steps=options.steps,
            epochs=epochs,
            max_duration=options.max_duration,
            workers=_default_workers(recipe) if options.workers is None else options.workers,
            save_every_steps=options.save_every_steps,
            save_every_seconds=options.save_every_seconds,
            until=stalled,
        )
        on_start()
        folder = options.out if is_first_process() else None
        page = until_the_end.enter_context(LiveReport(folder, _plan(recipe, total)))
        board = Board(folder, stepper.steps)
        validation = Validation(recipe, stepper, board, page, total)
        before = distributed.current().gather(scores_before_training(options.out))[0]
        if recipe.scores_first and not stepper.steps and not before:
            before = validation.logged()
        with closing(board), closing(batches), Progress(stepper.steps, total) as progress:
            for micro_batches in batches:
                if recipe.prepare:
                    recipe.prepare(recipe.model, stepper.steps, total)
                report = stepper.step(*micro_batches)
                if report.applied:
                    figures = {"loss": report.loss, "lr": report.lr, "grad_norm": report.grad_norm}
                    board.add(report.step, "train", figures)
                    speed = report.audio_seconds, report.step_seconds, report.phase_seconds
                    progress.update(report.step, report.loss, *speed, report.padding_share)
                    if report.step % interval == 0 or report.step == total:
                        validation.saved()
                page.stepped(report.padding_share)
            if stepper.steps not in dict(stepper.scores):  # skipped batches shortened the epochs
                validation.saved(wait=True)
        progress.say_phases()
        if stalled():
            say(f"Stopped early at step {stepper.steps}: validation has stopped improving.")
        with page.validating():
            after = keep_best(recipe, options.out, stepper.scores)
        page.finished(after, early=stalled())
    if before and after and after[recipe.objective] > before[recipe.objective]:
        say("The model validates worse than before training. Try a lower --lr, or more data.")
    return after | {f"{name}_before": value for name, value in before.items()}


def _stepper(recipe: Recipe, options: RunOptions, total_steps: int) -> Stepper:
    return Stepper(
        recipe.model,
        recipe.optimizer,
        recipe.loss,
        options.precision or "auto",
        lambda step: recipe.schedule(step, total_steps),
        recipe.clip_norm,
        options.out,
        split=recipe.split,
        seed=options.seed,
        memory_limit=options.memory_limit,
        activation_checkpointing=options.activation_checkpointing,
        rollbacks=options.rollbacks,
        deterministic=options.deterministic,
        accept_changes=options.accept_changes,
    )


def _plan(recipe: Recipe, total_steps: int) -> Summary:
    return Summary(
        total_steps=total_steps,
        objective=recipe.objective,
        parameters=sum(p.numel() for p in recipe.model.parameters() if p.requires_grad),
        utterances=len(recipe.data.lengths),
        audio_seconds=float(recipe.data.lengths.sum()),
    )


def _default_workers(recipe: Recipe) -> int:
    """On a CPU one is enough, and it is worth having only where forking starts it at no cost."""
    if recipe.device.type == "cuda":
        return min(os.cpu_count() or 1, 4)
    return int(multiprocessing.get_all_start_methods()[0] == "fork")
