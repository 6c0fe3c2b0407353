"""``Stepper``, the engine's public face. The step itself is in ``step/transaction.py``."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import nn

from halfstep.checkpoint.objects import Stateful
from halfstep.data.batching.loader import Examples
from halfstep.data.batching.plan import steps_per_epoch
from halfstep.engine import startup
from halfstep.engine.events import PendingEvent
from halfstep.engine.run import resume, state_dicts
from halfstep.engine.run.batch_loop import BatchLoop, LoopSettings
from halfstep.engine.run.context import Run
from halfstep.engine.run.kept import Kept
from halfstep.engine.run.open_loops import closed_at_exit
from halfstep.engine.run.over_loop import OverLoop
from halfstep.engine.run.planned_batches import PlannedBatches
from halfstep.engine.run.requested import Requested, name_devices
from halfstep.engine.run.survivors import Survivor
from halfstep.engine.run.unkept import UnkeptWatch
from halfstep.engine.step import checks
from halfstep.engine.step.micro_batches import SplitRule, number_micro_batches
from halfstep.engine.step.objective import ClipNorms, Schedulers, make_updaters
from halfstep.engine.step.optimizers import OneOrNamed
from halfstep.engine.step.report import StepReport
from halfstep.engine.step.runners import Losses, make_runners
from halfstep.precision import formats, scaling
from halfstep.runtime.cuda.fixed_shapes import FixShapes
from halfstep.runtime.errors import Interrupted, UsageError
from halfstep.runtime.system import memory
from halfstep.runtime.system.signals import HeldSignals
from halfstep.runtime.timers import PhaseTimer

BatchT = TypeVar("BatchT")


class Stepper:
    """Trains a model one update at a time, in mixed precision that cannot ruin the run.

    A step commits whole or changes nothing. One that is not finite, or runs out of memory, is
    replayed until its cause is known and dealt with. Under ``torchrun`` the processes' gradients
    are combined, with no wrapper around the model.

    It takes the place of ``autocast``, ``GradScaler`` and ``DistributedDataParallel``.

    >>> model = nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> stepper = Stepper(model, optimizer, lambda model, x: model(x).square().mean(), "fp32")
    >>> stepper.step(torch.ones(8, 4)).applied
    True

    Args:
        model: On its device, and in the mode (train or eval) that it should run in.
        optimizer: Any that needs no closure. Or several by name, like ``{"d": opt_d, "g": opt_g}``,
            which a step updates in that order, all or none.
        loss_fn: ``loss_fn(model, batch)`` gives a scalar tensor or a ``Loss``. It may be called
            several times for one batch, which arrives on the model's device. It may give named
            terms too, as in ``(loss, {"ctc": ctc})``. With several optimizers, one for each name.
        precision: ``auto``, ``fp32``, ``tf32``, ``bf16`` or ``fp16``.
        scheduler: A PyTorch scheduler, stepped after each applied update, or a function from the
            number of updates so far to a factor on the optimizer's learning rates. With several
            optimizers, one function for all, or a dict by name.
        clip_norm: The largest norm of an optimizer's whole gradient. It too may be a dict by name.
        run_dir: A folder for logs and checkpoints. If it holds a checkpoint, that is loaded.
        split: How to split a batch: ``"rows"`` by its examples, with their padding trimmed,
            a function from a batch to smaller batches, or ``None`` for never.
        seed: Keys dropout, data order and augmentation. By default torch's initial seed.
        loss_scale: Where fp16's loss scale starts.
        memory_limit: Bytes, or a size such as ``"4GB"``. It holds on a CPU too.
        activation_checkpointing: Recompute the model's blocks from the start, not only at need.
        rollbacks: How often divergence may be met by going back to the last good checkpoint at
            half the learning rate. Needs ``run_dir``.
        deterministic: Use only deterministic CUDA kernels.
        accept_changes: Resume although the data, or the optimizer's or other settings, differ.
        fixed_shapes: ``fixed_shapes(model, batch)`` pads a batch to one of a few shapes, without
            changing its loss. On a GPU, each shape's forward and backward pass is then one CUDA
            graph, so the loss must depend on nothing but the model's and the result's tensors.
        keep: Objects with ``state_dict`` and ``load_state_dict``, by name, such as an EMA copy or a
            scheduler that you step yourself. They are saved, restored and rolled back with the run.
        before_update: Called without arguments before an update is applied. ``.grad`` then holds
            the true gradient, unscaled and not yet clipped, which it may change.
        after_update: Called without arguments after each applied step, as to update an EMA copy.
        shard: What several processes divide among them: ``"none"``, the state of the
            ``"optimizer"``, or the whole ``"model"``, whose parameters then become ``DTensor``s.
            ``"auto"`` takes the least that fits.
        device: Where to train a model that is still on the host, as it may fit only in shards.
    """

    @memory.explaining_shortage("at the start of the run")
    def __init__(
        self,
        model: nn.Module,
        optimizer: OneOrNamed,
        loss_fn: Losses,
        precision: str = "auto",
        scheduler: Schedulers = None,
        clip_norm: ClipNorms = None,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        split: SplitRule = "rows",
        seed: int | None = None,
        loss_scale: float = scaling.INITIAL,
        memory_limit: int | str | None = None,
        activation_checkpointing: bool = False,
        rollbacks: int = 0,
        deterministic: bool = False,
        accept_changes: bool = False,
        fixed_shapes: FixShapes | None = None,
        keep: Mapping[str, Stateful] | None = None,
        before_update: Callable[[], object] | None = None,
        after_update: Callable[[], object] | None = None,
        shard: str = "auto",
        device: str | torch.device | None = None,
    ) -> None:
        checks.require_unwrapped(model)
        checks.require_settings(loss_scale, [before_update, after_update], rollbacks, run_dir)
        checks.require_matching(model, optimizer, loss_fn)
        limit_bytes = None if memory_limit is None else memory.parse_bytes(memory_limit)

        placement = startup.place_model(
            model,
            optimizer,
            precision=precision,
            shard=shard,
            device=device,
            memory_limit=limit_bytes,
        )
        if shard == "auto" and run_dir is None:
            placement.sharding.warn_of_own_checkpoints()
        runners = make_runners(
            model, optimizer, loss_fn, split, limit_bytes, deterministic, fixed_shapes
        )
        startup.prepare_runners(runners, placement)
        self._signals = HeldSignals()
        updaters = make_updaters(runners, scheduler, clip_norm, self._signals)

        world = placement.world
        runner = runners.joint
        seeds = world.all_gather(torch.initial_seed() if seed is None else seed)
        requested = Requested(
            seed=seeds[0],
            seed_is_given=seed is not None,
            precision=precision,
            device=name_devices(world, runner.device),
            memory_limit=limit_bytes,
            recompute=activation_checkpointing,
            accept_changes=accept_changes,
        )
        run = Run(
            runner=runner,
            world=world,
            timer=PhaseTimer(runner.device),
            requested=requested,
            state=startup.first_state(requested, list(updaters), float(loss_scale)),
            kept=Kept(keep, runner.device),
        )
        is_resumed = run_dir is not None and resume.open_folder(run, Path(run_dir), scheduler)
        if not is_resumed:
            resume.share_initial_weights(run)
        formats.flatten_recurrent_weights(model)

        self._run = run
        self._scheduler = scheduler
        self._transaction = startup.make_transaction(
            run,
            runners,
            updaters,
            placement,
            is_resumed=is_resumed,
            rollbacks=rollbacks,
            before_update=before_update,
            after_update=after_update,
        )
        self._loop = BatchLoop(run, self._transaction.guard)
        self._over = OverLoop(run, self._transaction.guard, self._loop)
        self._unkept = UnkeptWatch(run, scheduler, is_resumed)
        self._survivor = Survivor(run)

    @property
    def steps(self) -> int:
        """The number of updates applied, over the whole run."""
        return self._run.state.step

    @property
    def epoch(self) -> int:
        """The number of epochs that ``batches`` or ``over`` has completed."""
        return self._over.completed_epochs

    @property
    def precision(self) -> str:
        """The precision in use, or ``"auto"`` until the trial has chosen."""
        return self._run.state.precision or "auto"

    @property
    def pinned(self) -> frozenset[str]:
        """The modules held in fp32, named as in ``model.named_modules()``.

        The model's own name, ``""``, means only the code outside every submodule: the loss
        function and the model's own ``forward``.
        """
        return frozenset(self._run.state.pins)

    @property
    def loss_scale(self) -> float:
        """The current loss scale, which is 1 in a precision that needs none.

        Several optimizers have one each, and this is the lowest.
        """
        return self._run.loss_scale

    @property
    def scores(self) -> list[tuple[int, float]]:
        """The steps and scores given to ``save``, over the whole run."""
        return list(self._run.state.scores)

    def step(self, *micro_batches: Any) -> StepReport:
        """Make one update from all the micro-batches, weighted by their counts.

        Several micro-batches are gradient accumulation. With several processes, all must call it,
        each with its own micro-batches or with none. Ctrl-C during the update waits for the
        step's end.

        Raises:
            Diverged: The weights have gone bad, and no rollback is left.
            TrainingError: Too many batches in a row could not be trained on.
        """
        world = self._run.world
        if not micro_batches and world.size == 1:
            raise UsageError("step() needs at least one batch.")
        self._survivor.obey_sigterm()
        self._survivor.hold_sigterm()
        loaded = self._loop.take_handed_out()
        self._unkept.before_step(knows_the_position=loaded is not None or self._over.is_in_use)
        batches = self._over.before_step(micro_batches)
        numbered = number_micro_batches(batches, world.rank, world.size)
        with self._signals.until_leaving():
            with self._survivor.explaining("outside of the passes, as in the optimizer's update"):
                report = self._transaction.step(numbered, loaded)
            self._over.after_step()
            self._unkept.after_step()
        return report

    def over(
        self,
        loader: Iterable[BatchT],
        *,
        epochs: int | None = None,
        steps: int | None = None,
        save_every_steps: int | None = None,
        save_every_seconds: float | None = 600,
    ) -> Generator[BatchT, None, None]:
        """Yield the batches of your own loader, from where the run left off.

        With a ``run_dir``, checkpoints are saved between steps and at the end, and a stop signal
        saves and raises ``Interrupted``. The global generators are seeded for each batch, and
        ``set_epoch`` is called for you. With several processes, each passes its own loader.

        Args:
            loader: A ``DataLoader``, or any other iterable of batches.
            epochs: End after this many epochs in all.
            steps: End after this many updates in all. With neither, it ends with the epoch.
            save_every_steps: Save when the step number is a multiple of this.
            save_every_seconds: Save when this long has passed since the last save.
        """
        settings = LoopSettings(
            steps=steps,
            epochs=epochs,
            save_every_steps=save_every_steps,
            save_every_seconds=save_every_seconds,
        )
        call = self._over.call_for(loader, settings)
        self._transaction.tuner.steps_left = max((steps or 0) - self.steps, 0)
        loop = self._over.iterate(loader, call, settings)
        return closed_at_exit(self._survivor.between_steps(loop))

    def batches(
        self,
        examples: Examples,
        *,
        batch_seconds: float,
        steps: int | None = None,
        epochs: int | None = None,
        max_duration: float | None = None,
        workers: int = 0,
        save_every_steps: int | None = None,
        save_every_seconds: float | None = 600,
        until: Callable[[], bool] | None = None,
    ) -> Generator[tuple[Any, ...], None, None]:
        """Yield this process's micro-batches for each step, from where the run left off.

        Pass each tuple to ``step(*micro_batches)``. With a ``run_dir``, checkpoints are saved
        between steps and at the end, and a stop signal saves and raises ``Interrupted``. With
        several processes, all must call it.

        Args:
            examples: The training data.
            batch_seconds: The audio in one update, over all processes.
            steps: End after this many updates in all.
            epochs: End after this many epochs in all. With neither, it never ends.
            max_duration: Padded seconds on one device at once. By default, the most that fits.
            workers: Loader processes. Their number does not change the result.
            save_every_steps: Save when the step number is a multiple of this.
            save_every_seconds: Save when this long has passed since the last save.
            until: Asked before each step; true on any process ends the run.
        """
        if not batch_seconds > 0 or not (max_duration is None or max_duration > 0):
            raise UsageError("batch_seconds and max_duration must be positive.")
        self._over.forget()
        tuner = self._transaction.tuner
        source = PlannedBatches(
            run=self._run,
            tuner=tuner,
            examples=examples,
            batch_seconds=batch_seconds,
            max_duration=max_duration,
            workers=workers,
        )
        step_limits = [] if steps is None else [steps]
        if epochs is not None:
            step_limits.append(epochs * steps_per_epoch(examples.lengths, batch_seconds))
        tuner.steps_left = max(min(step_limits, default=0) - self.steps, 0)
        source.check()  # here already, so that this call raises and not the first iteration

        settings = LoopSettings(
            steps=steps,
            epochs=epochs,
            until=until,
            save_every_steps=save_every_steps,
            save_every_seconds=save_every_seconds,
        )
        loop = self._loop.iterate(source, settings)
        return closed_at_exit(self._survivor.between_steps(loop))

    def save(self, score: float | None = None, wait: bool = True) -> None:
        """Save a checkpoint now. With several processes, all must call it.

        Args:
            score: A validation score, lower being better. The best checkpoint and the last few
                scored ones outlast the others.
            wait: Return only once it is on the disk, and raise if it could not be written.
        """
        if self._run.checkpoints is None:
            raise UsageError("save() needs a Stepper that was given a run_dir.")
        if self._over.is_repeating:  # the checkpoint has seen this call already
            return
        if score is not None:
            self._run.state.add_score(score)
        with self._run.timer.host("saving"), self._survivor.watching():
            self._run.world.require_all("save()")
            self._over.save(wait)

    def state_dict(self) -> dict[str, Any]:
        """Copy the Stepper's own state, for a framework that writes its own checkpoints.

        It holds the step count, the precision and loss scale, the scheduler, what is kept, and the
        position of ``over``. Save the model and the optimizer beside it. One process may call it.
        """
        self._over.before_state_dict()
        self._run.runner.trainable.sharding.warn_of_own_checkpoints()
        return state_dicts.export(self._run, self._scheduler)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a result of ``state_dict``. With several processes, all must call it."""
        state_dicts.load(self._run, state, self._scheduler)
        self._over.adopt()
        self._transaction.guard.forget()

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a line for the current step to ``metrics.jsonl``."""
        self._run.log_metrics(values)

    def warn(self, kind: str, message: str) -> None:
        """Print the message and add it to ``events.jsonl``, unless this run has had that kind."""
        self._run.warn_once(PendingEvent(kind, message))

    def close(self) -> None:
        """Save what ``over`` has trained, end its workers, and let others use the run folder.

        While an error is being handled, the run is taken to have failed, and is not saved.

        Raises:
            Interrupted: A loop was left before it could obey a stop signal, and the run is saved.
        """
        self._close(sys.exception())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._close(error)

    def _close(self, error: BaseException | None) -> None:
        error = error or self._run.world.failure
        is_clean = False
        try:
            if error is None or self._is_safe_exit(error):
                with self._survivor.watching():
                    self._over.save_at_a_clean_exit()
                is_clean = True
            else:
                self._survivor.after(error)
        finally:
            self._loop.stop.pause()
            unanswered_signal = self._loop.stop.take()
            self._over.close()
            is_asked_to_end = isinstance(error, SystemExit | KeyboardInterrupt) or unanswered_signal
            has_failed = error is not None and not is_asked_to_end
            self._unkept.close(has_crashed=has_failed or self._run.world.failure is not None)
            self._transaction.reporter.review_speed()
            self._run.close(is_failing=not is_clean)
            self._survivor.close()
        if unanswered_signal and error is None:
            self._loop.stop_if_saved(unanswered_signal)

    def _is_safe_exit(self, error: BaseException) -> bool:
        """Return whether this is ``sys.exit(0)`` or a loop's stop, and a save would be whole.

        It may have come on one rank alone, or before a kept object's turn in this step.
        """
        is_success = isinstance(error, SystemExit) and error.code in (0, None)
        is_planned = is_success or isinstance(error, Interrupted)
        return is_planned and self._run.world.size == 1 and not self._run.kept.objects
