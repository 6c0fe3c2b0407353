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
    duration: int | None
    """Which of the duration logits it uses."""

    @property
    def columns(self) -> list[int]:
        """The scores of a cell whose sum is this arc's."""
        token = LABEL if self.labels else BLANK
        return [token] if self.duration is None else [token, FIRST_DURATION + self.duration]


class Topology(NamedTuple):
    """What tells RNN-T from TDT. A path ends with a blank that lands just past the last frame."""

    blank: int
    durations: tuple[int, ...] = ()
    """Empty for RNN-T."""
    sigma: float = 0.0
    """What every arc's log-probability is lowered by, which favours long durations."""

    @property
    def arcs(self) -> tuple[Arc, ...]:
        """The arcs that leave every cell, the blank's first."""
        if not self.durations:
            return (Arc(frames=1, labels=0, duration=None), Arc(frames=0, labels=1, duration=None))
        numbered = list(enumerate(self.durations))
        blanks = [Arc(frames, labels=0, duration=index) for index, frames in numbered if frames > 0]
        labels = [Arc(frames, labels=1, duration=index) for index, frames in numbered]
        return (*blanks, *labels)

    @property
    def columns(self) -> int:
        """How many scores a cell has."""
        return FIRST_DURATION + len(self.durations)
