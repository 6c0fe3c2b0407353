"""A curve of any length in bounded memory, which keeps its spikes."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MAX_BUCKETS = 512
_LARGEST_VALUE = 1e100
"""Values are clipped to this, since sums and ranges of larger ones could overflow."""

# A bucket is a row with these columns.
_COLUMNS = 6
_FIRST_STEP, _COUNT, _STEP_SUM, _SUM, _LOW, _HIGH = range(_COLUMNS)


class Series:
    """Values by step, in buckets of neighbouring steps that widen as the curve grows.

    Each bucket keeps its mean and its extremes. The array properties have one entry a bucket.
    """

    def __init__(self) -> None:
        self._buckets: Floats = np.empty((0, _COLUMNS))
        self._steps_per_bucket = 1
        self.not_finite = 0
        """How many values were left out because they were not finite."""

    def __len__(self) -> int:
        return len(self._buckets)

    def add(self, steps: Floats, values: Floats) -> None:
        """Add ``(count,)`` values at their ``(count,)`` steps, in any order."""
        is_finite = np.isfinite(values)
        self.not_finite += int((~is_finite).sum())
        steps = steps[is_finite]
        values = values[is_finite].clip(-_LARGEST_VALUE, _LARGEST_VALUE)

        # Each value begins as a bucket of its own.
        new_buckets = np.empty((len(steps), _COLUMNS))
        new_buckets[:, _COUNT] = 1
        new_buckets[:, [_FIRST_STEP, _STEP_SUM]] = steps[:, None]
        new_buckets[:, [_SUM, _LOW, _HIGH]] = values[:, None]
        self._merge(np.concatenate([self._buckets, new_buckets]), MAX_BUCKETS)

    def coarser(self, max_buckets: int) -> "Series":
        """Return the same curve in at most this many buckets."""
        copy = Series()
        copy._steps_per_bucket = self._steps_per_bucket
        copy._merge(self._buckets, max_buckets)
        return copy

    def _merge(self, rows: Floats, max_buckets: int) -> None:
        """Make the rows this curve's buckets, doubling the width until few enough remain."""
        if not len(rows):
            return
        rows = rows[np.argsort(rows[:, _FIRST_STEP], kind="stable")]
        while True:
            bucket_numbers = rows[:, _FIRST_STEP] // self._steps_per_bucket
            first_rows = np.flatnonzero(np.diff(bucket_numbers, prepend=-1))
            if len(first_rows) <= max_buckets:
                break
            self._steps_per_bucket *= 2
        self._buckets = np.add.reduceat(rows, first_rows)
        self._buckets[:, _FIRST_STEP] = rows[first_rows, _FIRST_STEP]
        self._buckets[:, _LOW] = np.minimum.reduceat(rows[:, _LOW], first_rows)
        self._buckets[:, _HIGH] = np.maximum.reduceat(rows[:, _HIGH], first_rows)

    @property
    def steps(self) -> Floats:
        """Each bucket's mean step."""
        return self._buckets[:, _STEP_SUM] / self._buckets[:, _COUNT]

    @property
    def means(self) -> Floats:
        """Each bucket's mean value."""
        return self._buckets[:, _SUM] / self._buckets[:, _COUNT]

    @property
    def sums(self) -> Floats:
        """The sum of each bucket's values."""
        return self._buckets[:, _SUM]

    @property
    def lows(self) -> Floats:
        """Each bucket's lowest value."""
        return self._buckets[:, _LOW]

    @property
    def highs(self) -> Floats:
        """Each bucket's highest value."""
        return self._buckets[:, _HIGH]

    @property
    def count(self) -> int:
        """How many finite values have been added."""
        return int(self._buckets[:, _COUNT].sum())

    @property
    def total(self) -> float:
        """The sum of all finite values."""
        return float(self.sums.sum())
