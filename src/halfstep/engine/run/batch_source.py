"""A run's batches from a saved position on, dealt among the processes."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from halfstep.data.batching.loader import Examples, Order, load_steps
from halfstep.data.batching.plan import EpochPlan, MicroBatcher
from halfstep.engine.autotune.batch_size import find_max_duration
from halfstep.engine.run.context import Run
from halfstep.engine.run.state import State
from halfstep.engine.step.activation_checkpointing import blocks
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.runtime.errors import UsageError, changed
from halfstep.runtime.system.console import say

Position = tuple[int, int]
"""An epoch, and an index into its plan."""


@dataclass
class Feed:
    examples: Examples
    batch_seconds: float
    run: Run

    def __post_init__(self) -> None:
        self.runner, self.world = self.run.runner, self.run.world

    @property
    def state(self) -> State:
        return self.run.state

    def check(self, accept_changes: bool) -> None:
        """Refuse data that the saved position does not refer to, unless that is accepted."""
        saved, lengths = self.state.plan, self.examples.lengths
        now = {
            "fingerprint": self.examples.fingerprint,
            "examples": len(lengths),
            "batch_seconds": self.batch_seconds,
        }
        self.state.losses.shuffled, difference = True, None
        if saved and saved["fingerprint"] != now["fingerprint"]:
            counts = f"{saved['examples']} examples then, {now['examples']} now"
            difference = f"the training data has changed ({counts})"
        elif saved and saved["batch_seconds"] != self.batch_seconds:
            difference = f"batch_seconds was {saved['batch_seconds']:g}, not {self.batch_seconds:g}"
        if difference and not accept_changes:
            raise changed(difference)
        if difference or not saved:
            self.state.plan, self.state.index = now, 0
        if difference:
            message = f"Going on as asked from the start of the epoch, although {difference}."
            self.run.tell(self.state.step, "change", message)

    def size(self, precisions: list[str], max_duration: float | None) -> dict[str, MicroBatcher]:
        """The cut for each precision: the given one, the saved one, or the largest that fits."""
        plan = self.state.plan
        if max_duration is not None:
            return dict.fromkeys(precisions, MicroBatcher(max_duration))
        if "max_duration" in plan:
            parts = plan["parts"]
            if parts < self.world.size:
                say(
                    f"Steps stay cut as they were for {parts} process(es), so a device may idle. "
                    "A smaller --max-duration gives all of them work."
                )
            return dict.fromkeys(precisions, MicroBatcher(plan["max_duration"], parts))
        found = self._durations(precisions)
        if not any(found.values()) and not self.state.recompute and blocks(self.runner.model):
            say("The longest utterance does not fit in memory, so activation checkpointing is on.")
            self.state.recompute = True
            found = self._durations(precisions)
        if not any(found.values()):
            raise UsageError(
                f"The longest utterance, of {self.examples.lengths.max():.1f} s, does not fit in "
                "memory by itself. Raise the memory limit, leave long clips out, or use a smaller "
                "model."
            )
        shortest = float(self.examples.lengths.min())
        return {
            name: MicroBatcher(seconds or shortest, self.world.size)
            for name, seconds in found.items()
        }

    def _durations(self, precisions: list[str]) -> dict[str, float]:
        wanted = self.batch_seconds / self.world.size
        with self.runner.transaction(self.state.seed):
            mine = {
                name: find_max_duration(
                    self.runner, self.examples, self.state.choices.at(name), wanted, self.state.seed
                )
                for name in precisions
            }
        everyone = self.world.gather(mine)
        return {name: min(found[name] for found in everyone) for name in precisions}

    def first_steps(self, cut: MicroBatcher, count: int) -> list[list[MicroBatch]]:
        """One process's share of the next steps, whole however they are cut, for the trial."""
        state, steps = self.state, []
        plan = EpochPlan(self.examples.lengths, self.batch_seconds, state.seed, state.epoch)
        for index in range(state.index, state.index + count):
            examples = plan[index % len(plan)][:: self.world.size]
            micro_batches = replace(cut, parts=1)(examples, self.examples.lengths)
            batches = self.examples.load(micro_batches, state.seed, state.epoch)
            steps.append([MicroBatch(batch, (number,)) for number, batch in enumerate(batches)])
        return steps

    def steps(
        self, cut: MicroBatcher, workers: int
    ) -> Generator[tuple[tuple[Any, ...], float, Position], None, None]:
        """This rank's batches for each step, their planned seconds, and the position after it."""
        for_loader, for_us = itertools.tee(self._orders(cut))
        orders = (order for order, _ in for_loader)
        pin = self.runner.device.type == "cuda"
        with closing(load_steps(self.examples, orders, self.state.seed, workers, pin)) as loaded:
            for batches, ((_, step, share), after) in zip(loaded, for_us, strict=True):
                seconds = sum(float(self.examples.lengths[m].sum()) for m in step[share])
                yield batches, seconds, after

    def _orders(self, cut: MicroBatcher) -> Iterator[tuple[Order, Position]]:
        lengths, epoch, start = self.examples.lengths, self.state.epoch, self.state.index
        while True:
            plan = EpochPlan(lengths, self.batch_seconds, self.state.seed, epoch)
            for index in range(start, len(plan)):
                share = slice(self.world.rank, None, self.world.size)
                order = epoch, cut(plan[index], lengths), share
                yield order, (epoch, index + 1) if index + 1 < len(plan) else (epoch + 1, 0)
            epoch, start = epoch + 1, 0
