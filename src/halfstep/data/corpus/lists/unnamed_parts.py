"""Refusing a list whose unused columns seem to choose a segment or a channel.

Without them, a row's text would be trained on more audio than it was written for.
"""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.corpus.lists.guesses import several_error
from halfstep.data.corpus.lists.table import Table
from halfstep.data.corpus.lists.times import parse_seconds
from halfstep.data.corpus.lists.values import Column
from halfstep.data.corpus.locate import has_audio_extension, has_channel
from halfstep.data.corpus.reading import quote
from halfstep.runtime.errors import UsageError

_SIDES = ("a", "b", "l", "r", "left", "right", "0", "1", "2")
_TIME_RANGE = re.compile(r"[\[(]?[\d.:]+ ?(?:-|-->|, ) ?[\d.:]+[\])]?")


def refuse_times(table: Table, columns: Sequence[Column], path: Column) -> None:
    """Refuse a list that seems to give segments: each row would get its whole recording."""
    numeric = [column for column in columns if column.has_numbers and column.is_dense]
    for first, second in itertools.pairwise(numeric):
        has_fractions = min(first.share(str.isdecimal), second.share(str.isdecimal)) < 0.5
        # A speaker's number before a duration is no start.
        starts_are_labels = first.may_be_labels and first.repeats
        are_rising = has_fractions and not starts_are_labels and _is_below(first, second)
        if are_rising or path.repeats:
            raise UsageError(
                f"Columns {first.label} and {second.label} of {table.name} may be the times of "
                f"segments ({quote(first.example)}, {quote(second.example)}). Give --columns "
                f"start={first.label},end={second.label} if so (or duration={second.label}), and "
                "--columns start=none if not."
            )


def refuse_time_ranges(table: Table, columns: Sequence[Column]) -> None:
    """Refuse a list that seems to give each segment in one cell, such as ``1.5-3.0``."""
    for column in columns:
        if column.mostly(_TIME_RANGE.fullmatch) and not column.repeats:
            raise UsageError(
                f"Column {column.label} of {table.name} may be the times of segments "
                f"({quote(column.example)}). Write them as two columns, start and end, if so, and "
                "give --columns start=none if not."
            )


def refuse_open_ends(table: Table, columns: Sequence[Column], start: Column, path: Column) -> None:
    """Refuse a list of starts whose segments are unlikely to run to their recordings' ends."""
    if not start.has_numbers or start.holds_only(("0", "0.0")):
        return
    numeric = [column for column in columns if column.has_numbers and not column.repeats]
    if numeric or (path.repeats and start.distinct > 1):
        example = numeric[0].label if numeric else "COLUMN"
        raise UsageError(
            f"Column {start.label} of {table.name} gives the starts of segments, but none is named "
            f"as their end. Give --columns end={example} or --columns duration={example}. Or "
            "give --columns end=none if each runs to its file's end, and --columns start=none if "
            "the files are cut already."
        )


def refuse_clips(table: Table, columns: Sequence[Column], path: Column) -> None:
    """Refuse a list that seems to name both each clip and the recording that it was cut from."""
    for column in columns:
        if column.distinct > path.distinct and column.mostly(has_audio_extension):
            raise several_error(table, "path", [path, column])


def refuse_channels(table: Table, columns: Sequence[Column], example: Path) -> None:
    """Refuse a list that seems to name each side of a call, of which ``example`` is one."""
    for column in columns:
        if column.distinct > 1 and column.holds_only(_SIDES) and has_channel(example, 1):
            raise UsageError(
                f"Column {column.label} of {table.name} may be the channel "
                f"({quote(column.example)}). Give --columns channel={column.label} if so, and "
                "--columns channel=none if not."
            )


def _is_below(first: Column, second: Column) -> bool:
    below = 0
    pairs = first.pairs_with(second)
    for start, end in pairs:
        try:
            if parse_seconds(start) < parse_seconds(end):
                below += 1
        except ValueError:
            continue
    return below > len(pairs) / 2
