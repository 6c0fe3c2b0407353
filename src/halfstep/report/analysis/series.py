"""A curve of any length in bounded memory, which keeps its spikes."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MOST_BUCKETS = 512
_LARGEST = 1e100  # sums and ranges of larger values could overflow
_FIRST_STEP, _COUNT, _STEP_SUM, _SUM, _LOW, _HIGH = range(6)


class Series:
    """Buckets of neighbouring steps, each with its mean and extremes. They widen as it grows."""

    def __init__(self) -> None:
        self._buckets: Floats = np.empty((0, 6))
        self._width = 1
        self.missing = 0
        """How many values were not finite."""

    def __len__(self) -> int:
        return len(self._buckets)

    def add(self, steps: Floats, values: Floats) -> None:
        finite = np.isfinite(values)
        self.missing += int((~finite).sum())
        steps, values = steps[finite], values[finite].clip(-_LARGEST, _LARGEST)
        new = np.stack([steps, np.ones_like(steps), steps, values, values, values], axis=1)
        self._hold(np.concatenate([self._buckets, new]), MOST_BUCKETS)

    def coarser(self, most: int) -> "Series":
        other = Series()
        other._width = self._width
        other._hold(self._buckets, most)
        return other

    def _hold(self, rows: Floats, most: int) -> None:
        if not len(rows):
            return
        rows = rows[np.argsort(rows[:, _FIRST_STEP], kind="stable")]
        while True:
            starts = np.flatnonzero(np.diff(rows[:, _FIRST_STEP] // self._width, prepend=-1))
            if len(starts) <= most:
                break
            self._width *= 2
        self._buckets = np.add.reduceat(rows, starts)
        self._buckets[:, _FIRST_STEP] = rows[starts, _FIRST_STEP]
        self._buckets[:, _LOW] = np.minimum.reduceat(rows[:, _LOW], starts)
        self._buckets[:, _HIGH] = np.maximum.reduceat(rows[:, _HIGH], starts)

    @property
    def steps(self) -> Floats:
        return self._buckets[:, _STEP_SUM] / self._buckets[:, _COUNT]

    @property
    def means(self) -> Floats:
        return self._buckets[:, _SUM] / self._buckets[:, _COUNT]

    @property
    def sums(self) -> Floats:
        return self._buckets[:, _SUM]

    @property
    def lows(self) -> Floats:
        return self._buckets[:, _LOW]

    @property
    def highs(self) -> Floats:
        return self._buckets[:, _HIGH]

    @property
    def count(self) -> int:
        return int(self._buckets[:, _COUNT].sum())

    @property
    def total(self) -> float:
        return float(self.sums.sum())
