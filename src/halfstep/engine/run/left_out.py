"""Naming the examples that turn out to be unusable while a run trains, whichever rank read them."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from halfstep.data.batching.loader import FetchedStep
from halfstep.data.batching.unusable import Unusable
from halfstep.engine.run.context import Run
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import warn

FILE = "left_out.jsonl"

_EXAMPLES_SHOWN = 20
_MOST_LOST_STEPS = 10
"""In a row. One step is no evidence, since its clips are of one length and junk is often short."""
_MOST_LOST_SHARDS = 2
"""Shards are read in sequence, so one that has gone may take any number of steps with it."""


def found_in_training(folder: Path) -> list[str]:
    """Give the lines of a run's file that were added as it trained. They have a ``step``."""
    try:
        lines = (folder / FILE).read_text(errors="replace").splitlines()
    except OSError:
        return []
    found = []
    for line in lines:
        with suppress(ValueError, TypeError):  # a kill may have cut the last one short
            if "step" in json.loads(line):
                found.append(line + "\n")
    return found


class LeftOutLog:
    """Gathers each step's unusable examples from all ranks, and names each once in a run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._folder = run.checkpoints.folder if run.checkpoints and run.world.is_main else None
        earlier = map(json.loads, found_in_training(self._folder) if self._folder else ())
        self._named = {(fields.get("id"), fields.get("cause")) for fields in earlier}
        self._named_shards: set[str] = set()
        self._lost_steps = 0
        self._unnamed: list[Unusable] = []
        """Those of lost steps wait, since the run may stop and read them again."""

    def reporting_failure(self, steps: Iterator[FetchedStep]) -> Iterator[FetchedStep]:
        """Yield the steps. If loading fails, tell the processes that wait in ``review``."""
        try:
            yield from steps
        except Exception:
            self._run.world.all_reduce_sum([0, True])  # COLLECTIVE, in place of ``review``'s.
            raise

    def review(self, own: Sequence[Unusable], example_count: int) -> bool:
        """Tell whether any example of a step is left to train on. All processes must call it.

        Raises:
            UsageError: Whole steps keep being unusable, as when a disk has gone.
        """
        world = self._run.world
        count, failures = world.all_reduce_sum([len(own), False])  # COLLECTIVE
        if failures:
            return True  # so that all come to the batch loop's vote, which ends the run
        if count:
            self._unnamed += itertools.chain(*world.all_gather(own))  # COLLECTIVE
        if count < example_count:
            self._name(self._unnamed)
            self._unnamed = []
            self._lost_steps = 0
            return True
        self._lost_steps += 1
        if self._lost_steps >= _MOST_LOST_STEPS and not self._has_lost_only_a_shard():
            raise UsageError(
                f"{len(self._unnamed):,} clips in a row cannot be used. {self._unnamed[-1]} "
                "Restore the audio, and run the same command again."
            )
        return False

    def _has_lost_only_a_shard(self) -> bool:
        shards = {error.shard for error in self._unnamed}
        is_all_data = len(self._unnamed) >= self._run.state.plan["examples"]
        return None not in shards and len(shards) <= _MOST_LOST_SHARDS and not is_all_data

    def _name(self, found: Sequence[Unusable]) -> None:
        for error in found:
            if error.shard and error.shard not in self._named_shards:
                self._named_shards.add(error.shard)
                message = f"Training goes on without some or all of {error.shard}, as {error}"
                warn(message, "left_out", examples=[error.shard])
        lines = []
        for name, cause in sorted({(e.example_id, e.cause) for e in found} - self._named):
            self._named.add((name, cause))
            fields = {"id": name, "cause": cause, "split": None, "step": self._run.state.step + 1}
            lines.append(json.dumps(fields) + "\n")
            count = len(self._named)
            if count <= _EXAMPLES_SHOWN:
                warn(f"Left out {name}: {cause}.", "left_out", examples=[name])
            elif count == _EXAMPLES_SHOWN + 1 or str(count).rstrip("0") == "1":  # 100, 1000, ...
                message = (
                    f"Left out {count:,} so far as they were read. The run's {FILE} lists all."
                )
                warn(message, "left_out", count=count)
        if self._folder and lines:
            with suppress(OSError), (self._folder / FILE).open("a") as file:
                file.writelines(lines)
