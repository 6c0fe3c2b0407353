"""What becomes of a recording: its segments, and the parts that are left out."""

from dataclasses import dataclass, field

from halfstep.decoding.words import Word


@dataclass(frozen=True)
class Segment:
    """A part of a recording, with its text. Times are in seconds."""

    start: float
    end: float
    text: str
    confidence: float
    """From 0 to 1."""
    words: tuple[Word, ...]
    line: int | None = None
    """Where its text starts in the text's file."""


@dataclass(frozen=True)
class LeftOut:
    """Text, speech or both, which is in no segment."""

    cause: str
    start: float
    end: float
    """The same as ``start`` if there is no speech."""
    text: str = ""
    line: int | None = None


@dataclass
class Outcome:
    """The result for one recording. Both lists are in the order of time."""

    segments: list[Segment] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)


class NoMatch(Exception):
    """A recording gives no segments. The message is the cause and the remedy."""
