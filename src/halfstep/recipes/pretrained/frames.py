"""How many frames a CTC model makes of some audio."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

from torch import Tensor

CountT = TypeVar("CountT", int, Tensor)

_MEASURED_FRAMES = 8


@dataclass(frozen=True)
class FrameRate:
    """A model gives one more frame for every ``hop`` samples."""

    first: int
    """The samples that its first frame takes."""
    hop: int

    @classmethod
    def measure(cls, frames_of: Callable[[int], int], sample_rate: int) -> Self:
        """Find the rate of a function from a number of samples to a number of frames."""
        counts = range(sample_rate // 4, 4 * sample_rate)
        frames = frames_of(counts.start) + 1

        def fewest_samples(wanted: int) -> int:
            return counts[bisect.bisect_left(counts, wanted, key=frames_of)]

        start = fewest_samples(frames)
        hop = (fewest_samples(frames + _MEASURED_FRAMES) - start) // _MEASURED_FRAMES
        return cls(first=start - (frames - 1) * hop, hop=hop)

    def frames(self, samples: CountT) -> CountT:
        """Count the frames. For less audio than the first one takes, that is 0 or less."""
        return (samples - self.first) // self.hop + 1

    def samples_for(self, frames: int) -> int:
        """Give the fewest samples that make this many frames."""
        return self.first + (frames - 1) * self.hop
