"""Where an utterance's audio is, and the error for audio that cannot be used."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import members

Floats = NDArray[np.float32]

SLACK_SECONDS = 0.15
"""How far a length may be from the declared one. Codecs pad, and manifests round."""

CUTTING_ADVICE = "'halfstep align' cuts a long recording and its text into segments"


class BadAudio(Exception):
    """The audio cannot be used. The message is the cause."""


class BadShard(BadAudio):
    """A shard is missing, damaged or changed, which concerns many clips."""


@dataclass(frozen=True, slots=True)
class Source:
    """A file, or a part of one. The path may be a URL, or lead into a shard (see ``members``)."""

    path: Path
    start: float = 0.0
    end: float | None = None
    """In seconds, as ``start`` is."""
    channel: int | None = None
    """From 0. Without one, all are mixed."""
    declared_seconds: float | None = None
    """The whole file's length by its manifest."""
    command: str | None = None
    """A shell command that writes the audio to standard output. ``path`` is its working folder."""

    @property
    def is_part(self) -> bool:
        """Whether this is a segment, and not the whole file."""
        return self.start > 0 or self.end is not None

    def __str__(self) -> str:
        whole = f"'{self.command}'" if self.command else members.shown(self.path)
        end = "the end" if self.end is None else f"{self.end:g} s"
        return f"{whole} from {self.start:g} s to {end}" if self.is_part else whole


def damaged(cause: str) -> BadAudio:
    """Make the error for a file that a decoder gave up on."""
    return BadAudio(f"the file is cut short, damaged or not audio ({cause})")


def cut_short(share: float) -> BadAudio:
    """Make the error for a file that holds only ``share`` of its declared audio."""
    return BadAudio(
        f"the file is cut short: it holds {share:.0%} of the audio that its header declares"
    )
