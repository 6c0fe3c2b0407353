"""A run's ``checkpoints`` folder: saving in the background, pruning, and finding a sound one."""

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
"""The folder, in a finished run, with the weights that the run stands for."""


class Store:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="halfstep-save")
        self._pending: Future[None] | None = None

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in names if match)

    def sound(
        self, on_damage: Callable[[int, str], None], only: tuple[str, ...] | None = None
    ) -> Iterator[tuple[int, Bundle]]:
        """The checkpoints that pass their checksums, newest first."""
        for step in reversed(self.steps()):
            try:
                yield step, bundle.read(self.path(step), only)
            except bundle.Damaged as damage:
                on_damage(step, str(damage))

    def newest(self) -> tuple[Bundle | None, dict[int, str]]:
        """The newest sound checkpoint if there is any, and what is wrong with each newer one."""
        damaged: dict[int, str] = {}
        for _, found in self.sound(damaged.__setitem__):
            return found, damaged
        if damaged:
            causes = "; ".join(f"{self.path(step).name}: {why}" for step, why in damaged.items())
            raise UsageError(
                f"Every checkpoint in {self.folder} is damaged ({causes}). Restore one from a "
                "copy, or move that folder away to start again from step 0."
            )
        return None, {}

    def set_aside(self, step: int) -> None:
        """Keep a damaged checkpoint for inspection, where it is not taken for a sound one."""
        target = self.folder.parent / "damaged" / self.path(step).name
        target.parent.mkdir(exist_ok=True)
        if target.exists():
            bundle.remove(target)
        rename(self.path(step), target)

    def save(
        self, step: int, content: Bundle, keep: Collection[int], first: Callable[[], None]
    ) -> None:
        """Start writing. Older checkpoints go only once this one is safe, and never ``keep``."""

        def work() -> None:
            first()
            bundle.write(self.path(step), content)
            for old in self.steps()[:-KEEP_LAST]:
                if old not in keep:
                    # On Windows, one that a program has open stays until a later save.
                    with suppress(PermissionError):
                        bundle.remove(self.path(old))

        assert self._pending is None, "call finish() first"
        self._pending = self._writer.submit(work)

    def finish(self, wait: bool = True) -> None:
        """Wait for the save in progress, and raise its ``OSError`` if it failed."""
        if self._pending and (wait or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()
