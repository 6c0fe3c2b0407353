"""Splitting lines into fields, whether or not their writer escaped its quotes."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

PUNCTUATION = ",;"
"""The delimiters that sentences have too."""

_MAX_LINES_IN_FIELD = 20
_LOOKS_LIKE_PATH = re.compile(r"\S\.\w{2,4}\W*+$|/")
_OPEN_QUOTE = re.compile(r' *+"(?:[^"]++|"")*+\Z')


class Record(NamedTuple):
    """The fields of one row, and the number of the line on which it starts."""

    line_number: int
    fields: list[str]


def split_fields(line: str, delimiter: str) -> list[str]:
    """Split a line into fields.

    A field counts as quoted only if it is so from end to end, with inner quotes doubled. Any other
    quote is text. The ``csv`` module would instead drop it, or swallow the lines that follow.
    """
    fields, _ = _scan(line, delimiter)
    return fields


def records(lines: Sequence[str], first: int, delimiter: str, width: int) -> Iterator[Record]:
    """Yield the rows from index ``first`` on, except those that hold nothing.

    ``width`` is the number of fields that a row should have.
    """
    index = first
    while index < len(lines):
        fields, line_count = _read_record(lines, index, delimiter, width)
        if any(map(str.strip, fields)):
            yield Record(index + 1, fields)
        index += line_count


def _read_record(
    lines: Sequence[str], index: int, delimiter: str, width: int
) -> tuple[list[str], int]:
    """Return the fields of the row that starts at ``index``, and how many lines it takes."""
    fields, has_open_quote = _scan(lines[index], delimiter)
    if not has_open_quote:
        return fields, 1
    # A spreadsheet cell may hold line breaks. But if this line and a later one are rows by
    # themselves, the quote was a stray.
    for last in range(index + 1, min(index + _MAX_LINES_IN_FIELD, len(lines))):
        if len(fields) >= width and _is_whole_row(lines[last], delimiter, width):
            break
        joined, has_open_quote = _scan("\n".join(lines[index : last + 1]), delimiter)
        if not has_open_quote:
            if len(joined) >= width:
                return joined, last + 1 - index
            break
    return fields, 1


def _scan(line: str, delimiter: str) -> tuple[list[str], bool]:
    """Return the fields, and whether one of them opens a quote that it does not close."""
    if '"' not in line:
        return line.split(delimiter), False
    fields = []
    has_open_quote = False
    start = 0
    while start <= len(line):
        quoted = _quoted_field(delimiter).match(line, start)
        if quoted:
            fields.append(quoted[1].replace('""', '"'))
            end = quoted.end()
        else:
            end = line.find(delimiter, start)
            if end < 0:
                end = len(line)
            fields.append(line[start:end])
            if _OPEN_QUOTE.match(line, start):
                has_open_quote = True
        start = end + 1
    return fields, has_open_quote


@functools.cache
def _quoted_field(delimiter: str) -> re.Pattern[str]:
    return re.compile(rf' *+"((?:[^"]++|"")*+)" *+(?={re.escape(delimiter)}|\Z)')


def _is_whole_row(line: str, delimiter: str, width: int) -> bool:
    fields = line.split(delimiter)
    if len(fields) < width:
        return False
    return delimiter not in PUNCTUATION or any(map(_LOOKS_LIKE_PATH.search, fields))
