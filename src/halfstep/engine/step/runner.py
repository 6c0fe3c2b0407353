"""Forward and backward passes that can be repeated, in any precision, and undone."""

import math
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.engine.loss import LossFunction
from halfstep.engine.splitting.means import Weighting
from halfstep.engine.splitting.parts import Refused, until_accepted
from halfstep.engine.step import environment
from halfstep.engine.step.attempt import Attempt, DeviceResults
from halfstep.engine.step.buffers import BufferSnapshot
from halfstep.engine.step.crashes import CrashWatch
from halfstep.engine.step.forward_backward import EagerForwardBackward, ForwardBackward, LossSums
from halfstep.engine.step.forward_state import Watch
from halfstep.engine.step.graphed import GraphedForwardBackward
from halfstep.engine.step.micro_batches import MicroBatch, Rule, Share, SplitRule, WeightedRows
from halfstep.engine.step.overlap import Overlap
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.trainable import Trainable
from halfstep.precision import formats
from halfstep.precision.tracing import Tracer
from halfstep.runtime import seeding, torch_compat
from halfstep.runtime.cuda import graphs, transfer
from halfstep.runtime.cuda.fixed_shapes import FixShapes
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import memory
from halfstep.runtime.timers import PhaseTimer


class _LastPass(NamedTuple):
    """The pass whose gradient is in the parameters' ``.grad``."""

    micro_batches: list[MicroBatch]
    config: PassConfig
    attempt: Attempt


class Runner:
    """Runs passes of one loss on this process. It never waits for another process.

    Every ``attempt`` inside a ``transaction`` starts from the same state and random seed, so the
    same micro-batches can be replayed with other settings.
    """

    can_declare_sums = True
    """Whether the user could return a ``Loss``. Inside a framework the loss is a bare tensor."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: LossFunction,
        split: SplitRule = "rows",
        memory_limit: int | None = None,
        deterministic: bool = False,
        fixed_shapes: FixShapes | None = None,
    ) -> None:
        self.model = model
        self.trainable = Trainable(model, optimizer)
        self.device = self.trainable.device
        eager = EagerForwardBackward(model, loss_fn, self.device, fixed_shapes)
        self.eager = eager
        self.forward_backward: ForwardBackward = eager
        if fixed_shapes is not None:
            self.forward_backward = GraphedForwardBackward(eager, self.trainable)
        self.split = split
        # A reference cycle would keep the model's memory after its Stepper has gone.
        self._weighted_rows = WeightedRows(partial(Runner._steady_loss, weakref.proxy(self)))
        self.memory_limit = memory_limit
        self.deterministic = deterministic
        self.crash_watch = CrashWatch(self.device)
        self.can_recompute = True  # until activation checkpointing has failed on this model
        self.committed: Watch | None = None
        """What the last transaction has changed beside buffers, should its step be undone."""
        self._loss_name = getattr(loss_fn, "__qualname__", "")
        self._needs_loss_scale: dict[str, bool] = {}

        # These belong to the transaction in progress.
        self._seed = 0
        self._modules: list[nn.Module] = []
        self._snapshot = BufferSnapshot([])
        self._watch: Watch | None = None
        self._has_uncommitted_pass = False
        self._last_pass: _LastPass | None = None

        if self.device.type == "cuda":
            environment.configure_cuda(self.device, memory_limit, deterministic)

    @contextmanager
    def transaction(self, seed: int) -> Iterator[None]:
        """Open a region whose passes leave no trace, unless ``commit`` is called."""
        self._seed = seed
        self.committed = None
        # The model is walked only once, since on a GPU the host sets the pace.
        self._modules = torch_compat.all_modules(self.model)
        self._snapshot = BufferSnapshot(self._modules)
        self._has_uncommitted_pass = False
        self._last_pass = None
        try:
            with seeding.preserved(self.device), torch.enable_grad():
                yield
        finally:
            if self._has_uncommitted_pass:
                self.undo()
            self._snapshot = BufferSnapshot([])
            self._watch = None
            self._last_pass = None

    def commit(self) -> None:
        """Keep what the last pass did to the buffers and the rest of the model."""
        if self._watch:
            self._watch.commit()
        self.committed = self._watch
        self._has_uncommitted_pass = False

    def undo(self) -> None:
        """Drop all gradients, and put the model back as the transaction found it."""
        self._last_pass = None
        if self._has_uncommitted_pass:
            if self._watch:
                self._watch.restore()
                self._watch = None
            self._snapshot.restore()
        self.trainable.sharding.drop_gradients()
        for parameter in self.trainable.parameters():
            parameter.grad = None
        for parameter in torch_compat.own_parameters(self._modules):
            parameter.grad = None

    def attempt(
        self,
        micro_batches: Sequence[MicroBatch],
        config: PassConfig,
        *,
        tracer: Tracer | None = None,
        timer: PhaseTimer | None = None,
        measure_memory: bool = False,
        before_waiting: Callable[[DeviceResults], None] | None = None,
        overlap: Overlap | None = None,
    ) -> Attempt:
        """Accumulate the micro-batches' gradients, from the state that the transaction began with.

        A failure is returned, not raised. Only a ``UsageError`` and a lost GPU get through, and
        whatever ``before_waiting`` raises. That is called when the whole pass has been queued.
        With an ``overlap`` that is on, the gradient goes to the other processes as it is made.
        """
        timer = timer or PhaseTimer(seeding.CPU)
        queue_once = partial(
            self._queue, micro_batches, config, tracer, timer, measure_memory, overlap
        )
        queue = partial(until_accepted, queue_once, _refused_part)
        self.crash_watch.begin_pass(config.paths)
        attempt, results = queue()
        # Graphs of other shapes may have taken the room, and they must not decide what fits.
        if attempt.out_of_memory_on and self._free_memory():
            attempt, results = queue()
            if attempt.out_of_memory_on:
                self._free_memory()
        if attempt.out_of_memory_on:
            self.trainable.require_room(self.memory_limit)

        if results is not None:
            fetch = transfer.Fetch(results.for_host)
            if before_waiting:
                before_waiting(results)
            try:
                attempt.fill_in(fetch.wait(), results)  # the one wait for the device
            except RuntimeError as error:  # of a kernel, which surfaces only now
                self.crash_watch.raise_if_fatal(error)
                _note_failure(attempt, error, micro_batches[-1])
            self.crash_watch.end_pass()
        if overlap is None or not overlap.is_on:
            self._last_pass = _LastPass(list(micro_batches), config, attempt)
        return attempt

    def _queue(
        self,
        micro_batches: Sequence[MicroBatch],
        config: PassConfig,
        tracer: Tracer | None,
        timer: PhaseTimer,
        measure_memory: bool,
        overlap: Overlap | None,
    ) -> tuple[Attempt, DeviceResults | None]:
        """Give the device all of a pass. There are no results if that fails, or has no batch."""
        self.undo()
        weightings = [self._weighting_of(micro_batch) for micro_batch in micro_batches]
        self._has_uncommitted_pass = True
        repeats_itself = self.eager.fixed_shapes is not None
        watch = self.eager.forward_state.watch(self._modules, repeats_itself)
        self._watch = watch
        if overlap:
            overlap.start_pass()
        attempt = Attempt()
        current = next(iter(micro_batches), None)
        try:
            loss_scale = self.loss_scale(config) or 1.0
            sums = LossSums(len(micro_batches), loss_scale)
            with (
                environment.configured(self.trainable, config, tracer, self.deterministic),
                environment.accounting_for_memory(
                    self.trainable, attempt, limit=self.memory_limit, measure=measure_memory
                ),
            ):
                for number, current in enumerate(micro_batches):
                    inputs = current.inputs
                    sums.micro_batch = current
                    sums.share = self._share_of(current, inputs, weightings[number])
                    sums.overlap = overlap if number == len(micro_batches) - 1 else None
                    self.seed_generators(current)
                    with self.trainable.sharding.micro_batch(sums):
                        self.forward_backward(inputs, config, sums, timer)
            watch.finish(is_complete=bool(micro_batches))
            if not micro_batches:
                return attempt, None
            if overlap and overlap.is_on:
                norm = overlap.finish_pass(self.trainable, sums.divisor, loss_scale)
            else:
                norm = self.trainable.gradient_norm()
            return attempt, DeviceResults(
                total=sums.total,
                count=sums.count,
                divisor=sums.divisor,
                terms=sums.terms,
                loss_scale=loss_scale,
                norm=norm,
                newly_bad_buffers=self._count_newly_non_finite(watch),
            )
        except UsageError:
            raise
        except Exception as error:
            self.crash_watch.raise_if_fatal(error)
            _note_failure(attempt, error, current)
            return attempt, None
        finally:
            watch.finish()  # now, since halfstep itself sets attributes between passes

    def seed_generators(self, micro_batch: MicroBatch) -> None:
        """Seed the global generators for a micro-batch's pass."""
        seeding.reseed(seeding.derive(self._seed, *micro_batch.key), self.device)

    def _count_newly_non_finite(self, watch: Watch) -> Tensor | None:
        in_buffers = self._snapshot.count_newly_non_finite()
        elsewhere = watch.count_newly_non_finite(self.device)
        if in_buffers is None:
            return elsewhere
        if elsewhere is None:
            return in_buffers
        return in_buffers.to(elsewhere.device) + elsewhere

    def _weighting_of(self, part: MicroBatch) -> Weighting | None:
        """Find this loss's own weights. Another loss of the step may have split the batch."""
        if part.share_of is None or self.eager.returns_sums:
            return None
        return self._weighted_rows.weighting(part.share_of)

    def _share_of(self, part: MicroBatch, inputs: Any, weighting: Weighting | None) -> Share | None:
        if part.share_of is None or self.eager.returns_sums:
            return None
        if weighting is None:
            raise ValueError("the losses of the parts do not add up to that of the batch")
        return part.share(inputs, weighting)

    def _steady_loss(self, part: MicroBatch) -> float:
        """Return a part's loss without randomness or batch statistics, or NaN if that fails."""
        if self._has_uncommitted_pass:
            self.undo()

        def score() -> float | Exception:
            try:
                with self.trainable.sharding.evaluating():
                    return self.eager.steady_loss(part.inputs)
            except Exception as error:
                self.crash_watch.raise_if_fatal(error)
                traceback.clear_frames(error.__traceback__)
                return error

        def refused(result: float | Exception) -> Refused:
            is_refusal = isinstance(result, Exception) and not memory.is_out_of_memory(result)
            return (part.parts, part.original_rows) if is_refusal else None

        loss = until_accepted(score, refused)
        return math.nan if isinstance(loss, Exception) else loss

    def _free_memory(self) -> bool:
        """Give the device's spare memory back, and return whether that included any graphs."""
        had_graphs = graphs.release()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        return had_graphs

    def reusable_attempt(
        self, micro_batches: list[MicroBatch], config: PassConfig
    ) -> Attempt | None:
        """Return the last attempt if it was this very one, since its gradient is still in place."""
        last = self._last_pass
        if last and last.micro_batches == micro_batches and last.config == config:
            return last.attempt
        return None

    @property
    def split_rule(self) -> Rule:
        """How a micro-batch may be split. The parts of a loss that is no ``Loss`` need weights."""
        if self.forward_backward.returns_sums is not False:
            return self.split
        can_weigh = self.split == "rows" and self.eager.fixed_shapes is None
        return self._weighted_rows if can_weigh else None

    def loss_scale(self, config: PassConfig) -> float | None:
        """Return the config's loss scale, or ``None`` if its precision needs none."""
        precision = config.precision
        if precision not in self._needs_loss_scale:  # cached, since it walks the model
            needs_one = formats.needs_loss_scale(precision, self.model, self.device)
            self._needs_loss_scale[precision] = needs_one
        return config.scale if self._needs_loss_scale[precision] else None

    def signature(self) -> object:
        """Return what tells this model and loss from others, whatever its weights."""
        module_classes = [type(module).__qualname__ for module in self.model.modules()]
        parameters = [
            (tuple(parameter.shape), parameter.requires_grad)
            for parameter in self.trainable.parameters()
        ]
        return module_classes, parameters, self._loss_name


def _refused_part(result: tuple[Attempt, DeviceResults | None]) -> Refused:
    attempt, _ = result
    part = attempt.raised_on
    return (part.parts, part.rows) if part and part.rows else None


def _note_failure(attempt: Attempt, error: Exception, micro_batch: MicroBatch | None) -> None:
    traceback.clear_frames(error.__traceback__)  # they hold the activations
    if memory.is_out_of_memory(error) and micro_batch is not None:
        attempt.out_of_memory_on = micro_batch
    else:
        attempt.error = error
        attempt.raised_on = micro_batch
