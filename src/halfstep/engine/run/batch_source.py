"""Where a run's batches come from, as an interface that can be replaced."""

from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

from halfstep.engine.run.state import Position


class LoadedStep(NamedTuple):
    """One process's share of a step's data."""

    micro_batches: tuple[Any, ...]
    planned_seconds: float
    """The seconds of audio in them, before any augmentation."""
    next_position: Position
    """Where the source goes on after this step. It is the same on every process."""


class BatchSource(Protocol):
    """Gives the same batches from the same position, so that a run can be resumed or rolled back.

    All processes call both methods together, at the start and again after each rollback.
    """

    def check(self) -> None:
        """Raise, or reset the run's stored position, if that refers to other data."""

    def steps_from(self, position: Position) -> Generator[LoadedStep, None, None]:
        """Yield steps without end. The caller closes the generator."""
