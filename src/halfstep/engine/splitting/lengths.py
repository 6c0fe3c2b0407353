"""The fields of a batch that may tell how long its examples are."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from halfstep.engine.splitting.rows import Path, Rows, as_integers, name_of

IGNORED_LABEL = -100

_MAX_MARKERS = 2
"""The tokens for a sequence's start and end, which its length may leave out."""


class Kind(IntEnum):
    """How lengths are given. Where several fit an axis, the first holds."""

    ABSOLUTE = 0
    MASK = 1
    RELATIVE = 2
    LABELS = 3
    WITH_MARKERS = 4


@dataclass(frozen=True, eq=False)
class Lengths:
    """A guess that a field gives each example's length. Only a tensor's padding can confirm it."""

    path: Path
    kind: Kind
    values: Tensor
    """``(rows,)``, on the host: counts, or for ``RELATIVE`` shares of the padded width."""
    width: int | None = None
    """The only padded width that they can be about, if there is just one."""

    def in_width(self, width: int) -> Tensor | None:
        """Return the lengths on an axis of this size, or ``None`` if they cannot be about it."""
        if self.width not in (None, width):
            return None
        if self.kind is not Kind.RELATIVE:
            return self.values if self.values.max() <= width else None
        exact = self.values * width
        rounding = max(1e-3, width * torch.finfo(torch.float32).eps)
        return exact.round().long() if (exact - exact.round()).abs().max() <= rounding else None

    @property
    def data_path(self) -> Path | None:
        """The tensor that it is paired with, in SpeechBrain's ``PaddedData(data, lengths)``."""
        is_paired = self.kind is Kind.RELATIVE and name_of(self.path) == "lengths"
        return (*self.path[:-1], "data") if is_paired else None


def find_lengths(rows: Rows) -> Iterator[Lengths]:
    """Yield every field that could hold lengths, judged by that field alone."""
    for path, counts in rows.counts().items():
        yield Lengths(path, Kind.ABSOLUTE, counts)
        for markers in range(1, _MAX_MARKERS + 1):
            yield Lengths(path, Kind.WITH_MARKERS, counts + markers, int(counts.max()) + markers)
    yield from _ends_of_supervisions(rows)

    for path, tensor in rows.rows_first().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            if tensor.min() > 0 and tensor.max() == 1:
                yield Lengths(path, Kind.RELATIVE, tensor.cpu().double())
        elif tensor.ndim > 1 and tensor.numel() == rows.count * tensor.shape[-1] > 0:
            lengths = _of_mask_or_labels(path, tensor.reshape(rows.count, -1))
            if lengths is not None:
                yield lengths


def _ends_of_supervisions(rows: Rows) -> Iterator[Lengths]:
    """Yield where the last supervision of each of Lhotse's cuts ends."""
    for path, owners in rows.owners.items():
        name = name_of(path)
        durations = as_integers(rows.fields[path])
        if name not in ("num_frames", "num_samples") or durations is None:
            continue
        start_name = "start_frame" if name == "num_frames" else "start_sample"
        starts = as_integers(rows.fields.get((*path[:-1], start_name)))
        ends = durations if starts is None else starts + durations
        last_ends = ends.new_zeros(rows.count).scatter_reduce(0, owners, ends, "amax")
        yield Lengths(path, Kind.ABSOLUTE, last_ends)


def _of_mask_or_labels(path: Path, tensor: Tensor) -> Lengths | None:
    """Read lengths off a ``(rows, width)`` mask of either polarity, or labels padded with -100."""
    is_named_mask = "mask" in name_of(path)
    if tensor.is_complex() or (tensor.is_floating_point() and not is_named_mask):
        return None
    tensor = tensor.cpu()
    width = tensor.shape[1]
    positions = torch.arange(width)
    if tensor.dtype.is_signed and (tensor == IGNORED_LABEL).any():
        ends = ((tensor != IGNORED_LABEL) * (positions + 1)).amax(1)
        return Lengths(path, Kind.LABELS, ends, width)

    polarities = (1, 0) if is_named_mask or tensor.dtype == torch.bool else (1,)
    for inside in polarities:
        counts = (tensor == inside).sum(1)
        expected = torch.where(positions < counts[:, None], inside, 1 - inside)
        if counts.min() > 0 and (tensor == expected).all():
            return Lengths(path, Kind.MASK, counts, width)
    return None
