"""Trimming some rows of a padded batch to their own lengths."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from halfstep.engine.splitting.lengths import Kind
from halfstep.engine.splitting.padding import PaddedAxis, Rounding
from halfstep.engine.splitting.rows import Fields, Rows, name_of

_NAMES_A_WIDTH = re.compile(r"^$|^[tu]$|max|len|longest|width|frames|samples")
_NAMES_A_TOTAL = re.compile(r"(n|num|total)_?(tokens|frames|samples)")
_NAMES_A_BATCH_SIZE = re.compile(r"batch_?size|bsz|(n|num)_?(sentences|utts|utterances|examples)")


class Trim(NamedTuple):
    """How one padded axis is trimmed."""

    rounding: Rounding
    includes_suspects: bool


Plan = tuple[Trim | None, ...]
"""A trim for each padded axis, or ``None`` to leave it as wide as it is."""


@dataclass(frozen=True)
class Trimmer:
    """Takes rows of a batch, and trims them by one of several plans."""

    rows: Rows
    axes: list[PaddedAxis]

    def plans(self) -> list[Plan]:
        """List the plans, from the safest. Each is for a model that has refused those before it."""
        confirmed = [Trim(axis.roundings()[0], includes_suspects=False) for axis in self.axes]
        forced = [trim._replace(includes_suspects=True) for trim in confirmed]
        undoubted = [
            None if axis.suspects else trim for axis, trim in zip(self.axes, confirmed, strict=True)
        ]
        plans: list[Plan] = [tuple(undoubted), self.untrimmed, tuple(confirmed), tuple(forced)]

        # The batch does not show which multiple the model needs, if the longest happens to be one.
        alternatives = [
            [None, *(Trim(rounding, includes_suspects=True) for rounding in axis.roundings()[1:])]
            for axis in self.axes
        ]
        for rank in range(max(map(len, alternatives), default=0)):
            for index, trims in enumerate(alternatives):
                if rank < len(trims):
                    plans.append((*forced[:index], trims[rank], *forced[index + 1 :]))
        return list(dict.fromkeys(plans))

    @property
    def untrimmed(self) -> Plan:
        """The plan that leaves every axis as it is."""
        return (None,) * len(self.axes)

    def outcome(self, rows: Sequence[int], plan: Plan) -> tuple[object, ...]:
        """Return a value that is equal for plans which make the same batch of these rows."""
        outcome: list[object] = []
        for axis, trim in zip(self.axes, plan, strict=True):
            width = _width(axis, rows, trim)
            is_trimmed = trim is not None and width < axis.width
            suspects = axis.suspects if trim and trim.includes_suspects else []
            members = (*axis.members, *suspects)
            outcome.append((width, members) if is_trimmed and members else None)
        return tuple(outcome)

    def take(self, rows: Sequence[int], plan: Plan) -> Fields:
        """Return the fields of a batch of these rows."""
        fields = self.rows.take(rows)
        widths: dict[int, int] = {}  # the new ones, by the old
        for axis, trim in zip(self.axes, plan, strict=True):
            if trim is None or not (axis.members or trim.includes_suspects):
                continue
            width = _width(axis, rows, trim)
            lengths = axis.lengths[list(rows)]
            widths.setdefault(int(axis.lengths.max()), int(lengths.max()))
            widths[axis.width] = width
            suspects = axis.suspects if trim.includes_suspects else []
            for path, number in itertools.chain(axis.members, suspects):
                is_time_first = number == self.rows.batch_axes[path]
                trimmed = fields[path].narrow(0 if is_time_first else number, 0, width)
                fields[path] = trimmed.contiguous()
            if axis.source.kind is Kind.RELATIVE:
                path = axis.source.path
                fields[path] = (lengths.double() / width).to(fields[path])
        self._update_numbers(fields, rows, widths)
        return fields

    def _update_numbers(self, fields: Fields, rows: Sequence[int], widths: dict[int, int]) -> None:
        """Renew the numbers that describe the whole batch, such as ``max_len`` or ``ntokens``."""
        counts = [*self.rows.counts().values(), *(axis.lengths for axis in self.axes)]
        totals = {int(lengths.sum()): int(lengths[list(rows)].sum()) for lengths in counts}
        for path, value in fields.items():
            if not _is_integer(value):
                continue
            name = name_of(path)
            number = int(value)
            if _NAMES_A_BATCH_SIZE.fullmatch(name) and number == self.rows.count:
                number = len(rows)
            elif _NAMES_A_TOTAL.fullmatch(name) and number in totals:
                number = totals[number]
            elif _NAMES_A_WIDTH.search(name):
                number = widths.get(number, number)
            fields[path] = value.new_tensor(number) if isinstance(value, Tensor) else number


def _width(axis: PaddedAxis, rows: Sequence[int], trim: Trim | None) -> int:
    if trim is None:
        return axis.width
    return trim.rounding.width_for(int(axis.lengths[list(rows)].max()))


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    return type(value) is int
