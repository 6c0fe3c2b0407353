"""How the losses of a batch's parts add up to its own, when the loss function gives a bare tensor.

That tensor may be a mean over examples, tokens or padded frames, or a sum, or it may compare the
examples. So a few examples are scored together and apart, and the weights that fit are taken.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.engine.splitting.parts import Parts
from halfstep.engine.splitting.rows import Path, flatten

_SAMPLE_SIZE = 4
_EXACT = 1e-3
_ROUGH = 0.5
"""Beyond this relative error, the parts' losses have little to do with the whole's."""


class Scored(NamedTuple):
    """Some rows, the batch that was made of them, and its loss, which is NaN if it failed."""

    rows: Sequence[int]
    batch: Any
    loss: float


Score = Callable[[Sequence[int]], Scored]


@dataclass(frozen=True)
class Weighting:
    """What a loss is the mean over."""

    description: str
    size: Callable[[Sequence[int], Any], float]
    """How many of those things there are in some rows and their batch."""
    is_exact: bool = True

    def error(self, whole: Scored, parts: list[Scored]) -> float:
        """Return how far the weighted losses of the parts are from the whole's, relative to it."""
        total = sum(part.loss * self.size(part.rows, part.batch) for part in parts)
        expected = whole.loss * self.size(whole.rows, whole.batch)
        return abs(total / expected - 1) if expected else math.inf


_SUM = Weighting("a sum", lambda rows, batch: 1)
_PER_EXAMPLE = Weighting("a mean over examples", lambda rows, batch: len(rows))


def find_weighting(parts: Parts, rows: Sequence[int], score: Score) -> Weighting | None:
    """Find the weights by which parts of these rows give their loss. ``None`` if none do."""
    means = list(_means(parts))
    sample = _score_sample(_most_different(parts, rows), score)
    if sample is None:
        return None
    best = min([*means, _SUM], key=lambda weighting: _rounded(weighting.error(*sample)))
    if best.error(*sample) <= _EXACT:
        return best

    # The padding may count in the loss. Then parts that keep all of it add up.
    method_number = parts.method_number
    if parts.stop_trimming():
        padded = _score_sample(sample[0].rows, score)
        for weighting in (*means, _SUM):
            if padded and weighting.error(*padded) <= _EXACT:
                return weighting
        parts.method_number = method_number

    # Terms with different means fit no weights. An example's own copy still leaves them the same.
    alone = sample[1][0]
    twice = score([*alone.rows, *alone.rows])
    fitting = [each for each in (*means, _SUM) if each.error(twice, [alone, alone]) <= _EXACT]
    closest = min(fitting, key=lambda weighting: weighting.error(*sample), default=None)
    if closest is None or closest.error(*sample) > _ROUGH:
        return None
    return replace(closest, is_exact=False)


def _rounded(error: float) -> float:
    """Hide differences that rounding alone makes, so that the plainest weighting wins a tie."""
    return max(error, 10 * torch.finfo(torch.float32).eps)


def _means(parts: Parts) -> Iterator[Weighting]:
    yield _PER_EXAMPLE
    for axis in parts.padded_axes:
        yield Weighting("a mean over tokens or frames", partial(_sum_of_lengths, axis.lengths))
    for axis in parts.padded_axes:
        path = (axis.members or axis.suspects)[0].path
        yield Weighting("a mean over padded frames", partial(_element_count, path))


def _sum_of_lengths(lengths: Tensor, rows: Sequence[int], batch: Any) -> float:
    return float(lengths[list(rows)].sum())


def _element_count(path: Path, rows: Sequence[int], batch: Any) -> float:
    return float(flatten(batch)[path].numel())


def _most_different(parts: Parts, rows: Sequence[int]) -> list[int]:
    """Choose a few rows whose lengths differ most, since those tell the weightings apart."""
    chosen = []
    for axis in parts.padded_axes:
        lengths = axis.lengths.tolist()
        chosen += [min(rows, key=lengths.__getitem__), max(rows, key=lengths.__getitem__)]
    return list(dict.fromkeys([*chosen, *rows]))[: _SAMPLE_SIZE + 1]


def _score_sample(rows: Sequence[int], score: Score) -> tuple[Scored, list[Scored]] | None:
    """Score the rows apart, and as many of the sound ones together as fit in memory."""
    alone = []
    for row in rows:
        scored = score([row])
        if math.isfinite(scored.loss):
            alone.append(scored)
        if len(alone) == _SAMPLE_SIZE:
            break
    while len(alone) > 1:
        together = score(sorted(scored.rows[0] for scored in alone))
        if math.isfinite(together.loss):
            return together, alone
        alone.pop()
    return None
