"""A CTC model's output for a whole recording, in a file of which any part can be read."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import Floats, loudness

LEVELS_PER_FRAME = 4
"""How often in a frame the loudness is measured, so that a word's edge can lie inside one."""

_VALUES_READ_AT_ONCE = 1 << 21
_LOWEST_LOG_PROB = -1e4  # fp16 holds it
_NOISE_FLOOR_SECONDS = 30.0


def record_type(classes: int) -> np.dtype[Any]:
    """Give the layout of one frame in the file."""
    return np.dtype([("log_probs", "<f2", (classes,)), ("levels", "<f2", (LEVELS_PER_FRAME, 2))])


def records(log_probs: Floats, samples: Floats, hop: int) -> NDArray[Any]:
    """Give a record for each ``hop`` samples, from the ``(time, classes)`` output for them.

    A model's convolutions lose a frame or two at the end. The last is repeated in their place.
    """
    count = -(-len(samples) // hop)
    result = np.empty(count, record_type(log_probs.shape[1]))
    rows = np.minimum(np.arange(count), len(log_probs) - 1)
    result["log_probs"] = np.maximum(log_probs[rows], _LOWEST_LOG_PROB)

    samples = np.pad(samples, (0, count * hop - len(samples)), mode="edge")
    result["levels"] = loudness.levels(samples, count * LEVELS_PER_FRAME).reshape(count, -1, 2)
    return result


@dataclass(frozen=True)
class Frames:
    """The frames of a recording. They stay on the disk, so its length costs no memory."""

    path: Path
    classes: int
    frame_seconds: float
    silent_classes: tuple[int, ...]
    """The blank, and the classes that only part words."""

    def __len__(self) -> int:
        return self.path.stat().st_size // record_type(self.classes).itemsize

    @property
    def seconds(self) -> float:
        """The recording's length, without the last frame, which it may not fill."""
        return (len(self) - 1) * self.frame_seconds

    def frames_in(self, seconds: float) -> int:
        """Count the frames of a duration."""
        return round(seconds / self.frame_seconds)

    def log_probs(self, start: int, end: int) -> Floats:
        """Read ``(end - start, classes)`` log-probabilities."""
        log_probs: Floats = self._read(start, end)["log_probs"].astype(np.float32)
        return log_probs

    def is_loud(self) -> NDArray[np.bool_]:
        """Tell where there is sound, ``LEVELS_PER_FRAME`` times in each frame."""
        step_seconds = self.frame_seconds / LEVELS_PER_FRAME
        parts = []
        for start, end in self._blocks(self.frames_in(_NOISE_FLOOR_SECONDS)):
            levels = self._read(start, end)["levels"].astype(np.float32).reshape(-1, 2)
            parts.append(loudness.is_loud(levels, step_seconds))
        return np.concatenate(parts)

    def best_path(self) -> NDArray[np.int32]:
        """Give each frame's likeliest class, or -1 where that is a silent one."""
        path = np.empty(len(self), np.int32)
        for start, end in self._blocks(_VALUES_READ_AT_ONCE // self.classes):
            best = self.log_probs(start, end).argmax(axis=1)
            path[start:end] = np.where(np.isin(best, self.silent_classes), -1, best)
        return path

    def _blocks(self, max_frames: int) -> Iterator[tuple[int, int]]:
        """Split the recording evenly, and yield each part's first frame and its end."""
        total = len(self)
        count = -(-total // max_frames)
        for number in range(count):
            yield number * total // count, (number + 1) * total // count

    def _read(self, start: int, end: int) -> NDArray[Any]:
        layout = record_type(self.classes)
        return np.fromfile(self.path, layout, count=end - start, offset=start * layout.itemsize)
