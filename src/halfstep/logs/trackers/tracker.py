"""What a tracker must do, and what is remembered of it from one start of a run to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from halfstep.runtime.system import files

FOLDER = "tracker"
"""In a run folder. It has each tracker's state and log, and the files of Weights & Biases."""
PROJECT = "halfstep"
FAILURE = "Forwarding has failed: "
"""What the line of the log starts with that gives the cause."""

# The order of what a run produces at one step.
TRAINING = 0
VALIDATION = 1
SAMPLES = 2


class Position(NamedTuple):
    """A place in a run's history."""

    step: int
    stage: int


BEGINNING = Position(-1, SAMPLES)


class Point(NamedTuple):
    """Values of curves at one step."""

    position: Position
    values: dict[str, float]


@dataclass
class State:
    """Which run of the tracker's this is, and how much it has been sent."""

    options: dict[str, Any] = field(default_factory=dict)
    """The run's, which tell whether a start from step 0 is the same run again."""
    address: str = ""
    """Where the user finds it."""
    sent: Position = BEGINNING
    rollbacks: int = 0
    own: dict[str, Any] = field(default_factory=dict)
    """The tracker's entries, such as its id of the run."""

    @staticmethod
    def path(run: Path, name: str) -> Path:
        """Give the file that holds the state of the tracker of this name."""
        return run / FOLDER / f"{name}.json"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the state. Without a file, nothing has been sent."""
        if not path.exists():
            return cls()
        state = cls(**files.read_json(path))
        state.sent = Position(*state.sent)
        return state

    def write(self, path: Path) -> None:
        """Write the state, whole or not at all."""
        files.write_atomically(path, files.json_bytes(asdict(self)))


class Tracker(Protocol):
    """A tracker's run, opened from the run folder and its ``State``, which it may correct."""

    def log_config(self, config: Mapping[str, Any]) -> None:
        """Record the settings. A resume may have changed some."""

    def log_points(self, points: Sequence[Point]) -> None:
        """Add to the curves."""

    def log_samples(self, step: int, paths: Sequence[Path]) -> None:
        """Add the audio, images and texts of a validation."""

    def log_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        """Replace the list of events."""

    def finish(self, state: str, scores: Mapping[str, float]) -> None:
        """End this start, in a state of the run's summary, with the best model's scores."""
