"""The batch source for ``Examples``: steps that are planned by duration, epoch by epoch."""

import copy
import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from halfstep.data.batching import collated
from halfstep.data.batching.loader import Examples, FetchedStep, StepRequest, load_steps
from halfstep.data.batching.order import Order
from halfstep.data.batching.plan import MicroBatcher
from halfstep.data.batching.shaped_plan import DrawsLengths, ShapedExamples
from halfstep.data.shards import kept_clips
from halfstep.engine.autotune import cpu_paths
from halfstep.engine.autotune.tuner import Tuner
from halfstep.engine.run.batch_source import LoadedStep
from halfstep.engine.run.changes import Change
from halfstep.engine.run.context import Run
from halfstep.engine.run.left_out import LeftOutLog
from halfstep.engine.run.state import Position
from halfstep.runtime import fast_paths
from halfstep.runtime.errors import UsageError, changed_settings_error
from halfstep.runtime.system import hardware


@dataclass(frozen=True, kw_only=True)
class PlannedBatches:
    """Deals each planned step's micro-batches among the processes, and loads this one's share."""

    run: Run
    tuner: Tuner
    examples: Examples
    batch_seconds: float
    max_duration: float | None
    workers: int

    def check(self) -> None:
        """Refuse data that the saved position does not refer to, unless the change is accepted."""
        state = self.run.state
        state.losses.shuffled = True
        change = self._change_since_saved()
        if change and not self.run.requested.accept_changes:
            raise changed_settings_error(change.description)
        if change and cpu_paths.are_planned(self.run):
            state.paths = None  # they go with the plan
        if change or not state.plan:
            state.plan = {
                "fingerprint": self.examples.fingerprint,
                "examples": len(self.examples.lengths),
                "batch_seconds": self.batch_seconds,
            }
            if isinstance(self.examples.dataset, DrawsLengths):
                self._choose_fixed_shapes()
            else:
                cpu_paths.decline(self.run, "this data set cannot be planned in fixed shapes")
            order = self._order(in_sequence=self.examples.needs_sequence)
            if order:
                state.plan["order"] = order.summary()
            state.index = 0
        if change:
            self.run.log_event(state.step, change.event(restarts_epoch=True))

    def steps_from(self, position: Position) -> Generator[LoadedStep, None, None]:
        """Size the micro-batches at once, and return a generator that loads the steps."""
        if self.run.state.step and not cpu_paths.are_planned(self.run):
            cpu_paths.decline(self.run, "HALFSTEP_FAST_PATHS=on counts only for a new run")
        # The saved plan decides, so that a run keeps its order on whatever device it goes on.
        examples = self.examples
        if examples.order:
            examples = copy.copy(examples)
            examples.order = self._saved_order()
        if self.run.state.plan.get("shaped"):
            if not isinstance(examples.dataset, DrawsLengths):
                raise UsageError(
                    "This run's epochs were planned with its recipe's own data set, and cannot go "
                    f"on with a {type(examples.dataset).__name__}. Start a new run."
                )
            examples = ShapedExamples.of(examples)
        with kept_clips.keeping():
            batcher = self.tuner.plan_micro_batches(examples, self.batch_seconds, self.max_duration)
        return self._load(examples, position, batcher)

    def _order(self, in_sequence: bool) -> Order | None:
        order = self.examples.order
        if order and not in_sequence:
            order = replace(order, shards=None)
        return order if order and order.summary() else None

    def _saved_order(self) -> Order | None:
        return self._order(in_sequence="shards" in self.run.state.plan.get("order", {}))

    def _change_of_order(self) -> Change | None:
        saved = self.run.state.plan.get("order", {})
        order = self._saved_order()
        now = order.summary() if order else {}
        if saved.get("mix") != now.get("mix"):
            shares = [summary.get("mix", "by length") for summary in (saved, now)]
            return Change.of("the mix", saved=shares[0], requested=shares[1])
        if saved != now:
            description = "the training data is divided into other shards or corpora"
            return Change("training examples", None, None, description)
        return None

    def _choose_fixed_shapes(self) -> None:
        """Plan in few shapes if each will be recorded as a CUDA graph, or compiled for a CPU."""
        state = self.run.state
        device = self.run.runner.device
        if device.type == "cuda" and fast_paths.are_allowed(device):
            state.plan["shaped"] = True
        # COLLECTIVE on a CPU.
        if cpu_paths.are_chosen(self.run, self.batch_seconds, self.tuner.steps_left):
            state.plan |= {"shaped": True, cpu_paths.PLAN_KEY: True}

    def _change_since_saved(self) -> Change | None:
        saved = self.run.state.plan
        if not saved:
            return None
        if saved["fingerprint"] != self.examples.fingerprint:
            count = len(self.examples.lengths)
            counts = f"{saved['examples']} examples then, {count} now"
            description = f"the training data has changed ({counts})"
            return Change("training examples", saved["examples"], count, description)
        if saved["batch_seconds"] != self.batch_seconds:
            description = (
                f"batch_seconds was {saved['batch_seconds']:g}, not {self.batch_seconds:g}"
            )
            return Change("batch_seconds", saved["batch_seconds"], self.batch_seconds, description)
        return self._change_of_order()

    def _load(
        self, examples: Examples, position: Position, batcher: MicroBatcher
    ) -> Generator[LoadedStep, None, None]:
        # The loader's workers read ahead, so it gets its own copy of the plan.
        for_loader, for_training = itertools.tee(self._plan(examples, position, batcher))
        orders = (order for order, _ in for_loader)
        pin_memory = self.run.runner.device.type == "cuda"
        loader = load_steps(examples, orders, self.run.state.seed, self.workers, pin_memory)
        log = LeftOutLog(self.run) if examples.checks_on_read else None
        steps = log.reporting_failure(loader) if log else loader
        with closing(loader):
            for step, (order, next_position) in zip(steps, for_training, strict=True):
                _, planned, own_share = order
                own = itertools.chain(*planned[own_share]) if step.left_out else ()
                lost = [index for index in own if index in step.left_out]  # a mix may repeat one
                errors = [step.left_out[index] for index in lost]
                # COLLECTIVE if the data set checks its examples as it reads them.
                if log and not log.review(errors, sum(map(len, planned))):
                    continue
                lost_seconds = float(examples.lengths[lost].sum())
                seconds = self._seconds_in(order) - lost_seconds
                self._remember_examples(examples, order, step)
                yield LoadedStep(step.micro_batches, seconds, next_position)

    def _remember_examples(self, examples: Examples, order: StepRequest, step: FetchedStep) -> None:
        """Let a micro-batch that has to be split be collated again."""
        collated.forget()
        if examples.coupled:
            return
        epoch, planned, own_share = order
        usable = [
            [index for index in indices.tolist() if index not in step.left_out]
            for indices in planned[own_share]
        ]
        for batch, indices in zip(step.micro_batches, filter(None, usable), strict=False):
            load = partial(examples.load_again, indices, self.run.state.seed, epoch)
            collated.remember(batch, load, examples.collate)

    def _plan(
        self, examples: Examples, start: Position, batcher: MicroBatcher
    ) -> Iterator[tuple[StepRequest, Position]]:
        """Yield what to load for each step, with the position after it."""
        world = self.run.world
        own_share = slice(world.rank, None, world.size)
        first_index = start.index
        for epoch in itertools.count(start.epoch):
            plan = examples.plan(self.batch_seconds, self.run.state.seed, epoch)
            if examples.checks_on_read:  # as a large corpus does, whose planning takes much room
                hardware.return_freed_memory()
            for index in range(first_index, len(plan)):
                micro_batches = batcher(plan[index], plan.seconds)
                order = (examples.augmentation_epoch(epoch, index), micro_batches, own_share)
                if index + 1 < len(plan):
                    yield order, Position(epoch, index + 1)
                else:
                    yield order, Position(epoch + 1, 0)
            first_index = 0

    def _seconds_in(self, order: StepRequest) -> float:
        _, micro_batches, own_share = order
        lengths = self.examples.lengths
        return sum(float(lengths[indices].sum()) for indices in micro_batches[own_share])
