"""``Stepper``: one update as a transaction."""

import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from halfstep.data.batching.loader import Examples
from halfstep.data.batching.plan import steps_per_epoch
from halfstep.engine.autotune.throughput import ThroughputMonitor, padding_share
from halfstep.engine.autotune.tuner import Tuner
from halfstep.engine.loss import LossFunction
from halfstep.engine.recovery import fp16_range
from halfstep.engine.recovery.divergence import DivergenceGuard
from halfstep.engine.recovery.retry import heal
from halfstep.engine.recovery.triage import Note, Triage
from halfstep.engine.run.batch_source import Feed, Position
from halfstep.engine.run.context import Run
from halfstep.engine.run.resume import open_run
from halfstep.engine.run.state import State
from halfstep.engine.step.micro_batches import MicroBatch, SplitRule
from halfstep.engine.step.runner import Runner
from halfstep.engine.step.update import Scheduler, Update, Updater
from halfstep.logs.journal import Event
from halfstep.precision import formats, scaling
from halfstep.runtime import distributed, seeding, trees
from halfstep.runtime.errors import Diverged, UsageError
from halfstep.runtime.system import hardware, memory
from halfstep.runtime.system.console import say
from halfstep.runtime.system.signals import StopRequest
from halfstep.runtime.timers import PhaseTimer


@dataclass(frozen=True)
class StepReport:
    """What became of one call of ``Stepper.step``. The figures cover all processes."""

    step: int
    """The number of updates applied so far."""
    applied: bool
    events: list[Event]
    loss: float = math.nan
    grad_norm: float = math.nan
    """Before clipping."""
    lr: float = math.nan
    audio_seconds: float = 0.0
    step_seconds: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=dict)
    padding_share: float | None = None
    """Of this process's batches, if they have ``lengths``, ``seconds`` or an ``attention_mask``."""


class Stepper:
    """Trains a model one update at a time, in mixed precision that cannot ruin the run.

    A step commits whole or changes nothing. One that is not finite, or runs out of memory, is
    replayed until its cause is known and dealt with. Under ``torchrun`` the processes' gradients
    are combined, with no wrapper around the model.

    >>> model = nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> stepper = Stepper(model, optimizer, lambda model, x: model(x).square().mean(), "fp32")
    >>> stepper.step(torch.ones(8, 4)).applied
    True

    Args:
        model: On its device, and in the mode (train or eval) that it should run in.
        optimizer: Any that needs no closure.
        loss_fn: ``loss_fn(model, batch)`` gives a scalar tensor or a ``Loss``. It may be called
            several times for one batch, which arrives on the model's device.
        precision: ``auto``, ``fp32``, ``tf32``, ``bf16`` or ``fp16``.
        scheduler: A PyTorch scheduler, stepped after each applied update, or a function from the
            number of updates so far to a factor on the optimizer's rates.
        clip_norm: The largest norm of the whole gradient.
        run_dir: A folder for logs and checkpoints. If it holds a checkpoint, that is loaded.
        split: How to split a batch whose loss is a ``Loss``: ``"rows"`` along the first dimension,
            a function from a batch to smaller batches, or ``None`` for never.
        seed: Keys dropout, data order and augmentation. By default torch's initial seed.
        loss_scale: Where fp16's loss scale starts.
        memory_limit: Bytes, or a size such as ``"4GB"``. It holds on a CPU too.
        activation_checkpointing: Recompute the model's blocks from the start, not only at need.
        rollbacks: How often divergence may be met by going back to the last good checkpoint at
            half the learning rate. Needs ``run_dir``.
        deterministic: Use only deterministic CUDA kernels.
        accept_changes: Resume although the data, or the optimizer's or other settings, differ.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: LossFunction,
        precision: str = "auto",
        scheduler: Scheduler = None,
        clip_norm: float | None = None,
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
    ) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UsageError("Pass the model without its wrapper: Stepper shares gradients itself.")
        if not scaling.FLOOR <= loss_scale < 2.0**127:
            raise UsageError(f"loss_scale must be from 1 to 2**126, not {loss_scale}.")
        if rollbacks and run_dir is None:
            raise UsageError("Rolling back needs checkpoints, so give a run_dir too.")
        limit = None if memory_limit is None else memory.parse_bytes(memory_limit)
        runner = Runner(model, optimizer, loss_fn, split, limit, deterministic)
        formats.require(precision, runner.device)

        self._runner, self._world = runner, distributed.join(runner.device)
        self._updater = Updater(runner, self._world, scheduler, clip_norm)
        self._timer = PhaseTimer(runner.device)
        self._fed: tuple[float, Position] | None = None
        self._accept_changes = accept_changes
        self._widened = formats.to_master_weights(model, optimizer)
        asked = State(
            self._world.gather(torch.initial_seed() if seed is None else seed)[0],
            precision=None if precision == "auto" else precision,
            asked_precision=precision,
            device=", ".join(sorted(set(self._world.gather(hardware.device_name(runner.device))))),
            scale=float(loss_scale),
            memory_limit=limit,
            recompute=activation_checkpointing,
        )
        self._run = Run(runner, self._world, asked)
        folder = None if run_dir is None else Path(run_dir)
        resumed = open_run(self._run, folder, scheduler, seed is not None, accept_changes)
        formats.flatten_recurrent_weights(model)
        self._tuner = Tuner(self._run, costs_told=resumed)
        self._guard = DivergenceGuard(self._run, rollbacks)
        self._pace = ThroughputMonitor(runner)

    @property
    def steps(self) -> int:
        """The number of updates applied, over the whole run."""
        return self._run.state.step

    @property
    def epoch(self) -> int:
        """The number of epochs that ``batches`` has completed."""
        return self._run.state.epoch

    @property
    def precision(self) -> str:
        """The precision in use, or ``"auto"`` until the trial has chosen."""
        return self._run.state.precision or "auto"

    @property
    def pinned(self) -> frozenset[str]:
        """The modules held in fp32, named as in ``model.named_modules()``.

        The model's own name, ``""``, stands for code outside every submodule only: the loss
        function and the model's own ``forward``.
        """
        return frozenset(self._run.state.pins)

    @property
    def loss_scale(self) -> float:
        """The current loss scale, which is 1 in a precision that needs none."""
        return self._runner.scale_of(self._run.state.choices) or 1.0

    @property
    def scores(self) -> list[tuple[int, float]]:
        """The steps and scores given to ``save``, over the whole run."""
        return list(self._run.state.scores)

    def step(self, *micro_batches: Any) -> StepReport:
        """One update from all the micro-batches, weighted by their counts.

        With several processes, all must call it, each with its own micro-batches or with none.

        Raises:
            Diverged: The weights have gone bad, and no rollback is left.
            TrainingError: Too many batches in a row could not be trained on.
        """
        if not micro_batches and self._world.size == 1:
            raise UsageError("step() needs at least one batch.")
        run, rank, size = self._run, self._world.rank, self._world.size
        pieces = [MicroBatch(batch, (rank + size * i,)) for i, batch in enumerate(micro_batches)]
        (planned_seconds, after), self._fed = self._fed or (0.0, None), None
        events = self._tuner.before_step(pieces)
        if widened := self._widened:
            message = f"{widened} tensors were in half precision and are now fp32 master weights."
            events.append(run.tell(self.steps + 1, "weights", message))
            self._widened = 0
        start = time.perf_counter()
        try:
            self._guard.before_step()
            update, notes, watched = self._transact(pieces, planned_seconds)
            events += [run.tell(self.steps + (update is None), *note) for note in notes]
            if update is None:
                self._guard.skipped(notes[-1])
        except Diverged as reason:
            events.append(self._guard.recover(str(reason)))
            return StepReport(self.steps, False, events)
        if after:
            run.state.epoch, run.state.index = after
        if update is None:
            return StepReport(self.steps, False, events)

        phases = self._timer.collect(wait=False)
        seconds = time.perf_counter() - start + phases["data"] + phases["saving"]
        figures = {"loss": update.loss, "grad_norm": update.grad_norm, "lr": update.lr}
        figures |= {"audio_seconds": update.audio_seconds, "step_seconds": seconds}
        if self.loss_scale != 1:
            watched["loss_scale"] = self.loss_scale
        if size > 1:
            watched["processes"] = size
        self.log(figures | watched | {f"{name}_seconds": value for name, value in phases.items()})
        padding = padding_share(micro_batches)
        work = update.audio_seconds / size or trees.element_count(micro_batches)
        if self._pace.add(work, seconds - phases["saving"], phases["data"], padding):
            self._review_pace()
        return StepReport(
            self.steps, True, events, phase_seconds=phases, padding_share=padding, **figures
        )

    def _review_pace(self) -> None:
        """Only printed: the logs must not depend on a timing."""
        for finding in self._pace.review(self._run.state.choices):
            say(finding)

    def _transact(
        self, pieces: list[MicroBatch], planned_seconds: float
    ) -> tuple[Update | None, list[Note], dict[str, float]]:
        run, state, runner = self._run, self._run.state, self._runner
        judge = Triage(runner, state.losses, self._guard.anchor, pieces, run.keep_failure)
        watching = state.precision == "fp16" and state.step >= state.next_watch
        with runner.transaction(state.step_seed):
            outcome = heal(judge, state.choices, self._world, self._timer, watching)
            state.recompute = outcome.choices.recompute
            state.max_elements = outcome.choices.max_elements
            seconds = _audio_seconds(outcome.pieces, planned_seconds)
            with self._timer.device("update"):
                update = self._updater.apply(
                    outcome.attempt, seconds, state.step, 0.5**state.rollbacks
                )
        notes, watched = outcome.notes, dict[str, float]()
        if update is None:
            return None, notes or [("data", "The batch's count is 0, so it was skipped.", {})], {}
        state.step += 1
        state.adopt(outcome.choices)
        if state.step == 1 and run.keeper:
            run.keeper.training.encode({})  # state that cannot be saved should fail now, not later
        self._guard.applied(update.loss, outcome)
        if outcome.ranges:
            warnings, watched = fp16_range.review(outcome.ranges, state, self._world)
            notes += warnings
        return update, notes, watched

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
        """This process's micro-batches for each step, from where the run left off.

        Pass each tuple to ``step(*micro_batches)``. With a ``run_dir``, checkpoints are saved
        between steps and at the end, and a stop signal saves and raises ``Interrupted``.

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
        feed = Feed(examples, batch_seconds, self._run)
        feed.check(self._accept_changes)
        stop = StopRequest()
        ends = [] if steps is None else [steps]
        if epochs is not None:
            ends.append(epochs * steps_per_epoch(examples.lengths, batch_seconds))
        self._tuner.steps_left = max(min(ends, default=0) - self.steps, 0)

        def done() -> bool:
            ended = epochs is not None and self.epoch >= epochs
            ended |= steps is not None and self.steps >= steps
            return ended or bool(until and self._world.add_up([until()])[0])

        def from_here() -> Iterator[tuple[Any, ...]]:
            """Until the end, or until a rollback replaces the state."""
            state = self._run.state
            feed.check(self._accept_changes)
            with closing(feed.steps(self._tuner.plan_cut(feed, max_duration), workers)) as stream:
                while self._run.state is state and not done():
                    with self._timer.host("data"):
                        micro_batches, planned_seconds, after = next(stream)
                    self._fed = planned_seconds, after
                    seed = seeding.derive(state.seed, "loop", *after, self._world.rank)
                    seeding.reseed(seed, self._runner.device)
                    yield micro_batches
                    state.epoch, state.index = after  # also if the loop passed this batch over
                    with self._timer.host("saving"):
                        self._run.between_steps(stop, save_every_steps, save_every_seconds)

        def all_batches() -> Generator[tuple[Any, ...], None, None]:
            with stop.listening():
                while not (done() and self._guard.ends_well()):
                    yield from from_here()
                self._run.save(wait=True, only_if_new=True)

        return all_batches()

    def save(self, score: float | None = None, wait: bool = True) -> None:
        """Save a checkpoint now. With several processes, all must call it.

        Args:
            score: A validation score, lower being better. The best checkpoint and the last few
                scored ones outlast the others.
            wait: Return only once it is on the disk, and raise if it could not be written.
        """
        if self._run.keeper is None:
            raise UsageError("save() needs a Stepper that was given a run_dir.")
        if score is not None:
            earlier = [entry for entry in self._run.state.scores if entry[0] != self.steps]
            ranked = math.inf if math.isnan(score) else float(score)
            self._run.state.scores = [*earlier, (self.steps, ranked)]
        with self._timer.host("saving"):
            self._run.save(wait)

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a line for the current step to ``metrics.jsonl``."""
        self._run.journal.metrics({"step": self.steps, **values})

    def warn(self, kind: str, message: str) -> None:
        """Print the message and add it to ``events.jsonl``, unless this run has had that kind."""
        if (mark := f"<{kind}>") not in self._run.state.warned:
            self._run.state.warned.append(mark)
            self._run.tell(self.steps, kind, message)

    def close(self) -> None:
        """Wait for a save in progress, and let other processes use the run folder."""
        self._review_pace()
        if self._run.keeper:
            self._run.keeper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _audio_seconds(pieces: Sequence[MicroBatch], planned: float) -> float:
    """What the batches say in a field ``seconds``, since augmentation changes lengths."""
    told = [trees.column(piece.batch, "seconds") for piece in pieces]
    return planned if None in told else float(sum(sum(seconds or ()) for seconds in told))
