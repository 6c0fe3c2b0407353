"""``GuardedBackward``: the engine's step without its update, for loops that make their own.

Each micro-batch is one transaction, as in ``engine/step/transaction.py``: forward and backward,
vote, recover. Collective calls are marked as they are there.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.autotune.tuner import Tuner
from halfstep.engine.events import PendingEvent
from halfstep.engine.loss import LossFunction
from halfstep.engine.recovery import fp16_range
from halfstep.engine.recovery.divergence import DivergenceGuard
from halfstep.engine.recovery.retry import recover
from halfstep.engine.run import resume, state_dicts
from halfstep.engine.run.context import Run
from halfstep.engine.run.requested import Requested, name_devices
from halfstep.engine.step.gradient_sync import ScaledGradient, SyncAfterVote
from halfstep.engine.step.micro_batches import MicroBatch, SplitRule
from halfstep.engine.step.objective import Objective
from halfstep.engine.step.optimizers import SOLE_NAME
from halfstep.engine.step.training_pass import TrainingPass, run_training_pass
from halfstep.engine.step.update import Updater
from halfstep.integrations import requirements
from halfstep.integrations.example_names import RowNamer
from halfstep.integrations.runner import FrameworkRunner
from halfstep.logs.journal import Event, Journal, json_safe
from halfstep.precision import formats
from halfstep.runtime import distributed, seeding, torch_compat
from halfstep.runtime.errors import Diverged
from halfstep.runtime.system import memory
from halfstep.runtime.system.console import say
from halfstep.runtime.timers import PhaseTimer

_MAX_SAVED_EVENTS = 1000


@dataclass(frozen=True)
class Outcome:
    """What became of one micro-batch on this process."""

    loss: float
    """NaN if nothing of it could be trained on."""
    parts: list[Any]
    """The batches of the loss function's last calls, which the gradient is of."""
    gradients: list[tuple[Tensor, Tensor]]
    """Each parameter that has a gradient, with that. It is finite, and has no loss scale."""
    has_left_out: bool
    """Whether any process left out examples."""
    trained_everywhere: bool
    """Whether every process had something left to train on."""


class GuardedBackward:
    """A forward and backward pass that recovers, for a loop that steps its optimizer itself.

    It takes the place of ``autocast``, ``GradScaler`` and ``DistributedDataParallel``. The loop
    keeps its clipping, optimizer, scheduler, checkpoints and random generators. In fp32 the
    gradients are those of ``loss_fn(model, batch).backward()``, bit for bit.

    >>> model = nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> guard = GuardedBackward(model, optimizer, "fp32")
    >>> loss = guard.backward(lambda model, x: model(x).square().mean(), torch.ones(8, 4))
    >>> guard.finish()
    >>> optimizer.step()

    Args:
        model: On its device, and without a data-parallel wrapper.
        optimizer: It is never stepped. With several, give any one.
        precision: ``auto``, ``fp32``, ``tf32``, ``bf16`` or ``fp16``.
        split: How to split a batch, as for ``Stepper``.
        memory_limit: Bytes, or a size such as ``"4GB"``. It holds on a CPU too.
        data_parallel: Whether to average the gradients over ``torch.distributed``'s processes. By
            default, if there are any. All must then make the same calls.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        precision: str = "auto",
        *,
        split: SplitRule = "rows",
        memory_limit: int | str | None = None,
        data_parallel: bool | None = None,
    ) -> None:
        if data_parallel is None:
            data_parallel = torch.distributed.is_available() and torch.distributed.is_initialized()
        requirements.require_replayable(model, data_parallel)
        limit_bytes = None if memory_limit is None else memory.parse_bytes(memory_limit)
        runner = FrameworkRunner(model, optimizer, split, limit_bytes)
        formats.require(precision, runner.device)
        requirements.widen_weights(model, optimizer)
        world = distributed.join(runner.device) if data_parallel else distributed.World()

        self.model = model
        self.optimizer = optimizer
        self.world = world
        self._runner = runner
        requested = Requested(
            seed=0,  # unused: the framework seeds the generators
            seed_is_given=False,
            precision=precision,
            device=name_devices(world, runner.device),
            memory_limit=limit_bytes,
            accept_changes=True,  # as the frameworks do
        )
        self._journal = _EventList(prints=world.is_main)
        self._run = Run(
            runner=runner,
            world=world,
            timer=PhaseTimer(seeding.CPU),
            requested=requested,
            state=requested.new_state(),
            journal=self._journal,
        )
        self._objective = Objective(self._run, SOLE_NAME, runner, Updater(runner.trainable))
        self._tuner = Tuner(self._run, has_reported_costs=False)
        self._divergence = DivergenceGuard(self._run, max_rollbacks=0)
        self._micro_batch_count = 0  # since the last update
        self._has_announced_precision = False
        resume.share_initial_weights(self._run)

    @property
    def steps(self) -> int:
        """The number of updates so far, by which events are numbered. A framework may set it."""
        return self._run.state.step

    @steps.setter
    def steps(self, steps: int) -> None:
        self._run.state.step = steps

    @property
    def precision(self) -> str:
        """The precision in use, or ``"auto"`` until the trial has chosen."""
        return self._run.state.precision or "auto"

    @property
    def pinned(self) -> frozenset[str]:
        """The modules held in fp32, named as in ``model.named_modules()``."""
        return frozenset(self._run.state.pins)

    @property
    def events(self) -> list[Event]:
        """All that was measured and recovered from, on any process, over the whole run."""
        return list(self._journal.events)

    def backward(self, loss_fn: LossFunction, batch: Any) -> float:
        """Add the gradient of ``loss_fn(model, batch)`` to each ``.grad``, and return the loss.

        The loss function may be called several times, also on parts of the batch. For gradient
        accumulation, divide inside it. If no example is left, the loss is NaN and nothing is added.

        Raises:
            Diverged: The weights have gone bad.
            TrainingError: Too many batches in a row could not be trained on.
        """
        outcome = self.compute(loss_fn, batch)
        accumulate(outcome.gradients)
        return outcome.loss

    def finish(self) -> None:
        """Average the gradients over the processes. Call it before each clipping and update."""
        world = self.world
        if world.size > 1:
            trainable = self._runner.trainable
            has_gradient = [parameter.grad is not None for parameter in trainable.parameters()]
            is_used = [ranks > 0 for ranks in world.all_reduce_sum(has_gradient)]  # COLLECTIVE
            own_share = ScaledGradient(factor=1 / world.size, norm=math.nan)
            with _explaining_divergence():
                SyncAfterVote(world).finish(trainable, own_share, is_used)  # COLLECTIVE
        self.steps += 1
        self._micro_batch_count = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the precision, the pins, the loss scale, what fits and the events, as JSON."""
        events = [asdict(event) for event in self._journal.events[-_MAX_SAVED_EVENTS:]]
        return {**state_dicts.export(self._run, None), "events": json_safe(events)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a result of ``state_dict``. With several processes, all must call it."""
        event_count = len(self._journal.events)
        state_dicts.load(self._run, state, schedulers=None)
        # Those of the run that is given up go, and those about changed settings stay.
        self._journal.events[:event_count] = [Event(**event) for event in state.get("events", ())]
        self._tuner.has_reported_costs = True
        self._divergence.forget()

    # The rest is for halfstep's own integrations.

    def compute(
        self, loss_fn: LossFunction, batch: Any, name_rows: RowNamer | None = None
    ) -> Outcome:
        """Compute a micro-batch's gradient, and leave every ``.grad`` as it was."""
        world = self.world
        is_first = self._micro_batch_count == 0
        if is_first:
            self._runner.trainable.refresh()
        number = world.rank + world.size * self._micro_batch_count
        micro_batches = [MicroBatch(batch, key=(number,), name_rows=name_rows)]
        self._micro_batch_count += 1

        with self._passes_of(loss_fn), _explaining_divergence():
            if is_first:
                self._tuner.before_step(micro_batches)  # COLLECTIVE if a trial is due.
                self._announce_precision()
            self._divergence.before_step()  # COLLECTIVE if the state shows an exploded loss.
            return self._train(micro_batches)

    def loss_on_good_batch(self, loss_fn: LossFunction) -> float:
        """Return a loss on this process's last batch that trained well, or NaN without one."""
        anchor = self._divergence.anchor
        if anchor is None:
            return math.nan
        with self._passes_of(loss_fn), self._runner.transaction(seed=0):
            return self._runner.attempt(anchor.micro_batches, self._run.state.pass_config).loss

    @property
    def evaluation_numerics(self) -> formats.Numerics:
        """Those of training if the user chose half precision, and otherwise fp32."""
        state = self._run.state
        is_chosen = state.asked_precision in formats.HALF_DTYPES
        return state.pass_config.numerics if is_chosen else formats.FP32

    def _announce_precision(self) -> None:
        """Tell a user who set no precision, and so may expect fp32, how to get that."""
        is_chosen_for_user = self._run.state.asked_precision == "auto"
        is_lower = self.precision not in ("auto", "fp32")
        if is_chosen_for_user and is_lower and not self._has_announced_precision:
            self._has_announced_precision = True
            say(
                f"halfstep: Training in {self.precision}, which halfstep chose. For plain fp32, "
                'pass precision="fp32" to halfstep\'s Trainer, callback or guard.'
            )

    def _train(self, micro_batches: list[MicroBatch]) -> Outcome:
        run = self._run
        state = run.state
        runner = self._runner
        with runner.transaction(seed=0):
            training_pass = run_training_pass(
                runner,
                micro_batches,
                state.pass_config,
                run.timer,
                trace_ranges=fp16_range.is_due(state),
            )
            objections, total_loss, trained_ranks = self._vote(training_pass)  # COLLECTIVE always.
            events: list[PendingEvent] = []
            if objections:
                # COLLECTIVE if the vote failed.
                training_pass, events = recover(
                    run, runner, training_pass, micro_batches, self._divergence.anchor
                )
                state.adopt_memory_settings(training_pass.config)
                _, total_loss, trained_ranks = self._vote(training_pass)
            gradients = self._true_gradients(training_pass)
            if training_pass.micro_batches:
                runner.commit()

        run.log_events(state.step + 1, events)
        if trained_ranks:
            self._adopt(training_pass, total_loss / trained_ranks, events)
        elif events:
            self._divergence.record_skip(events[-1])
        return Outcome(
            loss=training_pass.attempt.loss,
            parts=[part.inputs for part in training_pass.micro_batches],
            gradients=gradients,
            has_left_out=any("examples" in event.details for event in events),
            trained_everywhere=trained_ranks == self.world.size,
        )

    def _vote(self, training_pass: TrainingPass) -> list[float]:
        """Sum the objections, and the losses and the number of the processes with a gradient."""
        attempt = training_pass.attempt
        parameters = self._runner.trainable.parameters()
        has_trained = math.isfinite(attempt.loss) and any(p.grad is not None for p in parameters)
        loss = attempt.loss if has_trained else 0.0
        return self.world.all_reduce_sum([training_pass.needs_recovery, loss, has_trained])

    def _true_gradients(self, training_pass: TrainingPass) -> list[tuple[Tensor, Tensor]]:
        """Take the loss scale off the pass's gradients, and return them with their parameters."""
        attempt = training_pass.attempt
        trainable = self._runner.trainable
        if not attempt.count > 0:
            return []
        to_mean = ScaledGradient.of(attempt, attempt.count).factor
        if to_mean != 1 and trainable.gradients():
            torch_compat.foreach_mul_(trainable.gradients(), to_mean)
        return [(p, p.grad) for p in trainable.parameters() if p.grad is not None]

    def _adopt(self, training_pass: TrainingPass, loss: float, events: list[PendingEvent]) -> None:
        """Keep the precision, the pins and the loss scale of a pass that counts."""
        run = self._run
        objective = self._objective
        run.state.adopt_numerics(training_pass.config)
        objective.loss_scale = objective.loss_scale.after_update(training_pass.config.scale)
        self._divergence.record_update([loss], [training_pass], events)
        if training_pass.ranges is not None:
            # COLLECTIVE if the pass was traced, which the state decided.
            review = fp16_range.review(training_pass.ranges, objective, run.state, run.world)
            run.log_events(run.state.step + 1, review.warnings)

    @contextmanager
    def _passes_of(self, loss_fn: LossFunction) -> Iterator[None]:
        """Set the accumulated gradients aside for the block, where no failed pass reaches them."""
        parameters = self._runner.trainable.parameters()
        accumulated = [parameter.grad for parameter in parameters]
        self._runner.loss_fn = loss_fn
        try:
            yield
        finally:
            self._runner.loss_fn = None
            for parameter, gradient in zip(parameters, accumulated, strict=True):
                parameter.grad = gradient


@torch.no_grad()
def accumulate(gradients: list[tuple[Tensor, Tensor]]) -> None:
    """Add each gradient to its parameter's ``.grad``, as autograd would have."""
    for parameter, gradient in gradients:
        if parameter.grad is None:
            parameter.grad = gradient
        else:
            parameter.grad.add_(gradient)


@contextmanager
def _explaining_divergence() -> Iterator[None]:
    try:
        yield
    except Diverged as divergence:
        raise Diverged(
            f"Training diverged: {divergence}. Resume from an earlier checkpoint with a lower "
            "learning rate, or warm it up for longer."
        ) from None


class _EventList(Journal):
    """Keeps the events in memory. The framework's checkpoints and loggers do the writing."""

    def __init__(self, prints: bool) -> None:
        super().__init__(None)
        self.events: list[Event] = []
        self._prints = prints

    def log_event(self, event: Event, quietly: bool = False) -> None:
        self.events.append(event)
        if self._prints and not quietly:
            say(f"halfstep: {event}")
