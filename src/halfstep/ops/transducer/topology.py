"""The arcs of a transducer's lattice, in which cell ``(t, u)`` is frame t after u labels."""

from typing import NamedTuple


class Arc(NamedTuple):
    """One way to leave a cell."""

    frames: int
    """How many frames it moves on."""
    labels: int
    """1 if it emits the next label, and 0 if it emits the blank."""
    duration: int | None
    """Which of the duration logits it uses."""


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
