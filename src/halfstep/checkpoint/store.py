"""A run's ``checkpoints`` folder: saving in the background, pruning, and finding an intact one."""

import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from halfstep.checkpoint import bundle
from halfstep.checkpoint.bundle import Bundle
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.files import rename

KEEP_LAST = 5
BEST = "best"
"""The folder, in a finished run, that holds the weights which scored best."""


class CheckpointStore:
    """The checkpoints of one run, one bundle for each saved step."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self.keep_last = KEEP_LAST
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="halfstep-save")
        self._pending: Future[None] | None = None

    def path(self, step: int) -> Path:
        """Return the folder of a step's checkpoint."""
        return self.folder / f"step-{step:08d}"

    @property
    def averaged_count(self) -> int:
        """How many of the last validated checkpoints are kept to be averaged, if so many may be."""
        return KEEP_LAST if self.keep_last >= KEEP_LAST else 0

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, oldest first."""
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def intact(
        self, on_damage: Callable[[int, str], None], only: tuple[str, ...] | None = None
    ) -> Iterator[tuple[int, Bundle]]:
        """Yield the step and content of each checkpoint that passes its checksums, newest first.

        For each other one, ``on_damage`` gets the step and what is wrong. ``only`` limits which
        tensor files are read.
        """
        for step in reversed(self.steps()):
            try:
                yield step, bundle.read(self.path(step), only)
            except bundle.DamagedError as damage:
                on_damage(step, str(damage))

    def newest(self) -> tuple[Bundle | None, dict[int, str]]:
        """Read the newest intact checkpoint, or give ``None`` if there are no checkpoints.

        It also returns what is wrong with each newer one, by step.
        """
        damaged: dict[int, str] = {}
        for _step, checkpoint in self.intact(on_damage=damaged.__setitem__):
            return checkpoint, damaged
        if damaged:
            causes = "; ".join(
                f"{self.path(step).name}: {damage}" for step, damage in damaged.items()
            )
            raise UsageError(
                f"Every checkpoint in {self.folder} is damaged ({causes}). Restore one from a "
                "copy, or move that folder away to start again from step 0."
            )
        return None, {}

    def set_aside(self, step: int) -> None:
        """Move a damaged checkpoint to the run's ``damaged`` folder, for inspection."""
        target = self.folder.parent / "damaged" / self.path(step).name
        target.parent.mkdir(exist_ok=True)
        if target.exists():
            bundle.remove(target)
        rename(self.path(step), target)

    def save(
        self, step: int, content: Bundle, keep: Collection[int], before_writing: Callable[[], None]
    ) -> None:
        """Start writing a checkpoint in a background thread, which first calls ``before_writing``.

        Older checkpoints are pruned only once this one is safe, and never the steps in ``keep``.
        """

        def write_and_prune() -> None:
            before_writing()
            bundle.write(self.path(step), content)
            self.prune(keep)

        self.start(write_and_prune)

    def start(self, write: Callable[[], None]) -> None:
        """Call ``write`` in the background thread. ``finish`` takes its outcome."""
        assert self._pending is None, "call finish() first"
        self._pending = self._writer.submit(write)

    def prune(self, keep: Collection[int]) -> None:
        """Remove the checkpoints that are neither among the last nor in ``keep``."""
        for step in self.steps()[: -self.keep_last]:
            if step not in keep:
                # On Windows, one that a program has open stays until a later save.
                with suppress(PermissionError):
                    bundle.remove(self.path(step))

    def finish(self, wait: bool = True) -> None:
        """Wait for the save in progress, and raise its ``OSError`` if it failed.

        Without ``wait``, one that is still being written is left for a later call.
        """
        pending = self._pending
        if pending is not None and (wait or pending.done()):
            self._pending = None
            pending.result()
