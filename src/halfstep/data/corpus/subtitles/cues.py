"""What every format of subtitles is read into."""

from dataclasses import dataclass, field
from pathlib import Path

from halfstep.data.corpus.records import BadRow, Problem


@dataclass(frozen=True, slots=True)
class Cue:
    """What is said between two times, which are in seconds."""

    start: float
    end: float
    text: str
    """On one line, with its case and punctuation, and without what nobody says."""
    line: int
    """Where the file has it, from 1."""
    speaker: str | None = None
    channel: int | None = None
    """From 0. Only STM has channels."""

    def __post_init__(self) -> None:
        if self.end <= self.start:
            raise BadRow(
                f"it ends at {self.end:g} s, which is not after its start at {self.start:g} s"
            )


@dataclass
class Subtitles:
    """The cues of one file, and what else was found in reading it."""

    path: Path
    cues: list[Cue] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """The cues that could not be read."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what was decided. They hold no counts, so many files can share them."""

    def add_problem(self, line: int, cause: BadRow | str) -> None:
        """Note why the cue at a line is left out."""
        self.problems.append(Problem(f"{self.path} line {line}", str(cause)))
