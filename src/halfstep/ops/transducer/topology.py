"""The arcs of a transducer's lattice, in which cell ``(t, u)`` is frame t after u labels."""

from typing import NamedTuple

# A cell's scores are the log-probabilities of the blank, of the next label, and of each duration.
BLANK = 0
LABEL = 1
FIRST_DURATION = 2


class Arc(NamedTuple):
    """One way to leave a cell."""

    frames: int
    """How many frames it moves on."""
    labels: int
    """1 if it emits the next label, and 0 if it emits the blank."""
    duration: int | None = None
    """Which of the duration logits it uses."""
    margin: int = 0
    """How many of an utterance's last frames it does not leave."""

    @property
    def columns(self) -> list[int]:
        """The scores of a cell whose sum is this arc's."""
        token = LABEL if self.labels else BLANK
        return [token] if self.duration is None else [token, FIRST_DURATION + self.duration]


class Topology(NamedTuple):
    """What tells RNN-T from TDT. A path ends just past the last frame, with all labels emitted."""

    blank: int
    durations: tuple[int, ...] = ()
    """Empty for RNN-T."""
    sigma: float = 0.0
    """What every arc's log-probability is lowered by, which favours long durations."""
    is_monotonic: bool = False
    """For RNN-T: whether a label takes a frame, as the blank does."""

    @property
    def arcs(self) -> tuple[Arc, ...]:
        """The arcs that leave every cell, the blank's first."""
        if not self.durations:
            return (Arc(frames=1, labels=0), Arc(frames=1 if self.is_monotonic else 0, labels=1))
        numbered = list(enumerate(self.durations))
        blanks = [Arc(frames, labels=0, duration=index) for index, frames in numbered if frames > 0]
        # Only a blank ends a path, so a label must land on a frame.
        labels = [
            Arc(frames, labels=1, duration=index, margin=frames) for index, frames in numbered
        ]
        return (*blanks, *labels)

    @property
    def columns(self) -> int:
        """How many scores a cell has."""
        return FIRST_DURATION + len(self.durations)
