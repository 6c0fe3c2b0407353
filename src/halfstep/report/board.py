"""TensorBoard curves, if the package is installed."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from halfstep.runtime.console import say


class Board:
    """Writes nothing without a folder. A full disk must not stop a run, so errors are dropped."""

    def __init__(self, folder: Path | None, resumed_at: int) -> None:
        self._writer: Any = None
        if folder is None:
            return
        try:
            from torch.utils.tensorboard.writer import SummaryWriter
        except ImportError:
            say("For TensorBoard curves, run: pip install tensorboard")
            return
        with suppress(OSError):
            self._writer = SummaryWriter(folder, purge_step=resumed_at + 1, flush_secs=30)

    def add(self, step: int, group: str, values: Mapping[str, float]) -> None:
        with suppress(OSError):
            for name, value in values.items() if self._writer else ():
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def close(self) -> None:
        with suppress(OSError):
            if self._writer:
                self._writer.close()
