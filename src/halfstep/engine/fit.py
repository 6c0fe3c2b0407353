"""The training loop of every recipe."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from halfstep.checkpoint.bundle import EMA
from halfstep.checkpoint.store import KEEP_LAST
from halfstep.engine.autotune.tuner import Tuning
from halfstep.engine.events import PendingEvent
from halfstep.engine.options import RunOptions
from halfstep.engine.plan import RunPlan, plan_of
from halfstep.engine.recipe import Recipe, Schedule
from halfstep.engine.run.changes import Change
from halfstep.engine.run.folder_watch import FolderWatch
from halfstep.engine.run.notices import NoticeLog
from halfstep.engine.run.selection import has_stalled, keep_best
from halfstep.engine.run.validation import Validator
from halfstep.engine.settings import Settings
from halfstep.engine.step import optimizers
from halfstep.engine.step.objective import Schedulers
from halfstep.engine.step.report import StepReport
from halfstep.engine.stepper import Stepper
from halfstep.logs.board import Board
from halfstep.logs.journal import VALIDATION_DATA, scores_before_training
from halfstep.logs.progress import Progress
from halfstep.optim.averaging import WeightAverage
from halfstep.precision import formats
from halfstep.report.analysis import forgetting, phrases, quality
from halfstep.report.live import LiveReport
from halfstep.report.summary import Summary
from halfstep.runtime import distributed
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import is_main_process, say, warn

_MAX_FORKED_WORKERS = 12
_MAX_SPAWNED_WORKERS = 4  # each imports torch for itself
_CORES_BESIDE_WORKERS = 2  # for training, and for pinning its batches
_SHARED_BYTES_PER_WORKER = 200_000_000  # for the batches that it has ready


@dataclass(frozen=True, kw_only=True)
class DataNews:
    """What a run must log about its data as it starts."""

    events: Sequence[PendingEvent] = ()
    """Those that have been printed already."""
    changes: Sequence[Change] = ()
    """Those that the user has accepted."""


def fit(
    recipe: Recipe,
    options: RunOptions,
    on_start: Callable[[], None],
    news: DataNews | None = None,
    notices: NoticeLog | None = None,
    on_step: Callable[[], None] = lambda: None,
    tuning: Tuning | None = None,
) -> dict[str, float]:
    """Start or resume the run in ``options.out``, and return its best model's validation scores.

    ``on_start`` is called once nothing can refuse the run any more. ``notices`` is given the run's
    log then. ``on_step`` is called after each step. ``tuning`` is that of a timed copy of the run.
    """
    run_dir = options.out
    assert run_dir is not None
    notices = notices or NoticeLog()
    plan = plan_of(recipe, options)
    formats.require(options.valid_precision or "fp32", recipe.device)
    stepper = make_stepper(recipe, options, plan.total_steps)
    if stepper.steps == 0:
        stepper._transaction.tuner.tuning = tuning

    def stops_early() -> bool:
        return plan.may_stop_early and has_stalled(stepper.scores, plan.total_steps)

    with stepper:
        batches = stepper.batches(
            recipe.data,
            batch_seconds=plan.batch_seconds,
            steps=options.steps,
            epochs=plan.epochs,
            max_duration=options.max_duration,
            workers=choose_workers(recipe, options),
            save_every_steps=options.save_every_steps,
            save_every_seconds=options.save_every_seconds,
            until=stops_early,
        )
        if news:
            _log_data_news(stepper, news)
        notices.open(stepper._run, run_dir)
        on_start()
        writable_dir = run_dir if is_main_process() else None
        with LiveReport(writable_dir, _summary(recipe, plan.total_steps, notices)) as page:
            board = Board(writable_dir, stepper.steps)
            validator = Validator(
                recipe, stepper, board, page, plan.total_steps, options.valid_precision
            )
            logged = scores_before_training(run_dir, lasting=forgetting.MEASURES)
            # COLLECTIVE always. Only rank 0 is sure to see the log.
            before = distributed.current().all_gather(logged)[0]
            folder = FolderWatch(run_dir)
            stepper._run.kept.call_before_saves(folder.check)
            if recipe.scores_first and stepper.steps == 0 and not before:
                if recipe.evaluate:
                    say("Validating the starting model.")
                before = validator.validate_and_log()
            validator = replace(validator, before=before)

            with (
                closing(board),
                closing(batches),
                Progress(stepper.steps, plan.total_steps) as progress,
                stepper._survivor.watching(),  # while ``batches`` still holds off SIGTERM
            ):
                if not (news and news.changes):
                    _validate_if_missed(plan, validator)
                _train(batches, plan, validator, progress, folder, on_step)
            progress.print_time_by_phase()
            stepper._transaction.reporter.review_speed()  # of a run too short to have had one
            if stops_early():
                say(f"Stopped early at step {stepper.steps}: validation has stopped improving.")

            with page.validating():
                after = keep_best(
                    recipe,
                    run_dir,
                    stepper.scores,
                    validator.numerics,
                    before,
                    known=validator.known_scores,
                    keep_last=_keep_last(options),
                )
            _warn_if_worse(recipe.objective, before, after)
            _warn_if_forgotten(recipe.protected, before, after)
            page.finish(after, early=stops_early())

    return after | {f"{name}_before": value for name, value in before.items()}


def _warn_if_worse(objective: str, before: dict[str, float], after: dict[str, float]) -> None:
    regression = quality.regression(objective, before, after)
    if regression:
        warn(
            f"The model validates worse than before training: {regression}. Try a lower --lr, or "
            "more data.",
            "worse",
            score=regression.key,
            before=regression.before,
            after=regression.after,
        )


def _warn_if_forgotten(
    protected: Sequence[str], before: dict[str, float], after: dict[str, float]
) -> None:
    losses = [loss for loss in forgetting.losses(before, after) if loss.key in protected]
    if losses:
        changes = phrases.listed([str(loss) for loss in losses])
        warn(
            f"The model has forgotten some of what it could do: {changes}. A lower --lr or "
            "fewer --epochs keep more. If only this data matters, give --narrow.",
            "forgetting",
            scores=[loss.key for loss in losses],
        )


def _log_data_news(stepper: Stepper, news: DataNews) -> None:
    """Log the news. Scores on other validation data can no longer pick the best model."""
    run = stepper._run
    for event in news.events:
        run.log_event(stepper.steps, event, quietly=True)
    run.log_events(stepper.steps, [change.event() for change in news.changes])
    if any(change.setting == VALIDATION_DATA for change in news.changes):
        run.state.scores = []
    if news.changes:
        stepper.save()  # COLLECTIVE. The run's files are about to forget the old data.


def _validate_if_missed(plan: RunPlan, validator: Validator) -> None:
    """Make up for a validation that was cut short by the loss of a rank."""
    stepper = validator.stepper
    is_due = stepper.steps > 0 and stepper.steps % plan.validate_every_steps == 0
    is_missing = validator.is_ranked and stepper.steps not in dict(stepper.scores)
    if is_due and validator.recipe.evaluate and is_missing:
        validator.validate_and_save()


def _train(
    batches: Iterable[tuple[Any, ...]],
    plan: RunPlan,
    validator: Validator,
    progress: Progress,
    folder: FolderWatch,
    on_step: Callable[[], None],
) -> None:
    """Step through the batches, validating on the way and at the end."""
    recipe = validator.recipe
    stepper = validator.stepper
    for micro_batches in batches:
        report = train_step(recipe, stepper, micro_batches, stepper.steps, plan.total_steps)
        folder.check()
        if report.applied:
            figures = {"loss": report.loss, "lr": report.lr, "grad_norm": report.grad_norm}
            validator.board.add_scalars(report.step, "train", figures)
            validator.board.add_scalars(report.step, "parts", report.parts)
            progress.update(
                report.step,
                report.loss,
                report.audio_seconds,
                report.step_seconds,
                report.phase_seconds,
                report.padding_share,
                report.parts,
            )
            if report.step % plan.validate_every_steps == 0 or report.step == plan.total_steps:
                progress.show_validation(report.step)
                validator.validate_and_save()
        validator.page.after_step(report.padding_share)
        on_step()

    validated_steps = [step for step, _ in stepper.scores]
    if stepper.steps not in validated_steps:  # skipped batches have shortened the epochs
        validator.validate_and_save(wait=True)


def train_step(
    recipe: Recipe, stepper: Stepper, micro_batches: Sequence[Any], step: int, total_steps: int
) -> StepReport:
    """Prepare the model for ``step`` of ``total_steps``, train it, and update its EMA."""
    if recipe.prepare:
        recipe.prepare(recipe.model, step, total_steps)
    report = stepper.step(*micro_batches)
    average = stepper._run.kept.average
    if average and report.applied:
        average.follow(report.step)
    return report


def make_stepper(recipe: Recipe, options: RunOptions, total_steps: int) -> Stepper:
    """Make the run's ``Stepper``, which resumes what ``options.out`` holds."""
    decay = Settings.of(options).ema
    keep: dict[str, Any] = {}
    if decay:
        trained = partial(optimizers.parameters_of, optimizers.as_one(recipe.optimizer))
        keep[EMA] = WeightAverage(recipe.model, trained, decay)
    stepper = Stepper(
        recipe.model,
        recipe.optimizer,
        recipe.loss,
        precision=options.precision or "auto",
        scheduler=_schedulers(recipe, total_steps),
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
        shard=options.shard or "auto",
        device=recipe.destination,
        keep=keep,
    )
    assert stepper._run.checkpoints is not None
    stepper._run.checkpoints.store.keep_last = _keep_last(options)
    return stepper


def _keep_last(options: RunOptions) -> int:
    return Settings.of(options).keep_checkpoints or KEEP_LAST


def _schedulers(recipe: Recipe, total_steps: int) -> Schedulers:
    def of_the_step(schedule: Schedule) -> Callable[[int], float]:
        return lambda step: schedule(step, total_steps)

    if isinstance(recipe.schedule, Mapping):
        return {name: of_the_step(schedule) for name, schedule in recipe.schedule.items()}
    return of_the_step(recipe.schedule)


def _summary(recipe: Recipe, total_steps: int, notices: NoticeLog) -> Summary:
    trained = (parameter for parameter in recipe.model.parameters() if parameter.requires_grad)
    return Summary(
        total_steps=total_steps,
        objective=recipe.objective,
        unranked_steps=recipe.unranked_steps(total_steps) if recipe.unranked_steps else 0,
        parameters=sum(parameter.numel() for parameter in trained),
        utterances=len(recipe.data.lengths),
        audio_seconds=float(recipe.data.lengths.sum()),
        speed_warnings=notices.about_speed,  # the same list, which the run adds to
    )


def choose_workers(recipe: Recipe, options: RunOptions) -> int:
    """Give ``--workers``, or its default."""
    if options.workers is not None:
        return options.workers
    workers = default_workers(recipe.device)
    if recipe.device.type == "cuda":
        say(f"Loading with {workers} worker(s) for each GPU. --workers chooses another number.")
    return workers


def default_workers(device: torch.device) -> int:
    """Give the number of loader processes, which changes no result."""
    can_fork = multiprocessing.get_all_start_methods()[0] == "fork"
    if device.type != "cuda":
        # One is enough, and it is worth having only where forking starts it at no cost.
        return 1 if can_fork else 0
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    by_cores = hardware.usable_cores() // local_ranks - _CORES_BESIDE_WORKERS
    by_memory = hardware.shared_memory_bytes() / local_ranks / _SHARED_BYTES_PER_WORKER
    most = _MAX_FORKED_WORKERS if can_fork else _MAX_SPAWNED_WORKERS
    return max(int(min(by_cores, by_memory, most)), 1)
