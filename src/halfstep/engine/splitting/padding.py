"""Finding the padded axes of a batch, from its lengths and from what lies beyond them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.engine.splitting.lengths import IGNORED_LABEL, Kind, Lengths, find_lengths
from halfstep.engine.splitting.rows import Path, Rows

_MULTIPLES = (*range(1, 17), 32, 64, 128, 256)


class Rounding(NamedTuple):
    """How a collate function gets from the longest length to the padded width."""

    multiple: int
    extra: int

    def width_for(self, longest: int) -> int:
        """Return the padded width."""
        return max(math.ceil((longest + self.extra) / self.multiple), 1) * self.multiple


class Member(NamedTuple):
    """One axis of one tensor, numbered as if its rows came first."""

    path: Path
    axis: int


@dataclass(eq=False)
class PaddedAxis:
    """An axis, such as time, that some tensors share and that is padded to the longest example."""

    source: Lengths
    lengths: Tensor
    width: int
    members: list[Member] = field(default_factory=list)
    """Where there is nothing but constant padding beyond the lengths."""
    suspects: list[Member] = field(default_factory=list)
    """Where only the size fits. That may be chance, or padding that was augmented."""

    def roundings(self) -> list[Rounding]:
        """List the rules that give this width, the tightest first."""
        return _roundings(int(self.lengths.max()), self.width)


def find_padded_axes(rows: Rows) -> list[PaddedAxis]:
    """Return the axes on which a part of the batch could be shorter.

    One that is much wider than its longest example, like Whisper's 3000 frames, has a fixed size.
    """
    sources = list(find_lengths(rows))
    tensors = {path: x for path, x in rows.rows_first().items() if x.ndim > 1 and x.numel()}
    pairs = {source.data_path: source for source in sources if source.data_path in tensors}
    unpaired = [source for source in sources if source.data_path not in tensors]
    axes: dict[tuple[Lengths, int], PaddedAxis] = {}

    def axis_of(source: Lengths, lengths: Tensor, width: int) -> PaddedAxis:
        return axes.setdefault((source, width), PaddedAxis(source, lengths, width))

    unexplained = {}
    for path, tensor in tensors.items():
        if path in pairs:
            lengths = pairs[path].in_width(tensor.shape[1])
            if lengths is not None:
                axis_of(pairs[path], lengths, tensor.shape[1]).members.append(Member(path, 1))
            continue
        unexplained[path] = tensor
        for axis in range(1, tensor.ndim):
            best = _best_lengths(path, tensor.movedim(axis, 1), unpaired)
            if best is not None:
                axis_of(*best, tensor.shape[axis]).members.append(Member(path, axis))
                unexplained.pop(path, None)

    for source in unpaired:
        if source.kind in (Kind.ABSOLUTE, Kind.MASK):
            axis_of(source, source.values, int(source.values.max()))
    found = [axis for axis in axes.values() if axis.lengths.min() < axis.lengths.max()]
    for path, tensor in unexplained.items():
        _note_suspect(path, tensor, found)

    has_unexplained_signal = any(x.is_floating_point() for x in unexplained.values())

    def is_safe(axis: PaddedAxis) -> bool:
        # Trimming rescales relative lengths, which would falsify them for any other tensor.
        if axis.source.kind is not Kind.RELATIVE:
            return True
        is_shared = sum(other.source is axis.source for other in found) > 1
        return not (is_shared or has_unexplained_signal)

    return [axis for axis in found if (axis.members or axis.suspects) and is_safe(axis)]


def _roundings(longest: int, width: int) -> list[Rounding]:
    multiples = [multiple for multiple in _MULTIPLES if 2 * multiple <= width]
    candidates = [Rounding(multiple, extra) for multiple in multiples for extra in (0, 1)]
    return [rule for rule in (*candidates, Rounding(1, 2)) if rule.width_for(longest) == width]


def _best_lengths(
    path: Path, tensor: Tensor, sources: list[Lengths]
) -> tuple[Lengths, Tensor] | None:
    """Return the lengths beyond which a ``(rows, width, ...)`` tensor is padding, if any."""
    width = tensor.shape[1]
    confirmed = []
    for source in sources:
        lengths = source.in_width(width)
        if lengths is None or not _roundings(int(lengths.max()), width):
            continue
        # A decoder's inputs are its labels, one step late.
        delay = 1 if source.kind is Kind.LABELS else 0
        if source.path == path or _is_padded(tensor, lengths + delay):
            confirmed.append((source, lengths))
    return min(confirmed, key=lambda pair: (pair[0].kind, int(pair[1].sum())), default=None)


def _is_padded(tensor: Tensor, lengths: Tensor) -> bool:
    """Return whether each row stays the same beyond its length, in a way that is no chance."""
    tails = [row[length:] for row, length in zip(tensor, lengths.tolist(), strict=True)]
    # A clip that is not finite may be so in its padding too.
    tails = [tail for tail in tails if len(tail) and tail.isfinite().all()]
    if not tails or not all((tail == tail[0]).all() for tail in tails):
        return False
    if (tensor == tensor[:, :1]).all():
        return False  # it would pass for any lengths
    if any(len(tail) > 1 for tail in tails):
        return True
    frames = torch.cat(tails)
    is_usual_value = (frames == 0).all() or (frames == IGNORED_LABEL).all()
    return bool(is_usual_value or (len(frames) > 1 and (frames == frames[0]).all()))


def _note_suspect(path: Path, tensor: Tensor, axes: list[PaddedAxis]) -> None:
    """Add a tensor to an axis whose width it has, preferring one that is confirmed."""
    for padded in sorted(axes, key=lambda padded: not padded.members):
        if padded.width in tensor.shape[1:]:
            padded.suspects.append(Member(path, tensor.shape.index(padded.width, 1)))
            return
