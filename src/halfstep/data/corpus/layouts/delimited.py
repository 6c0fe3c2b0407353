"""Cutting lines into fields, whether or not their writer escaped its quotes."""

import functools
import re
from collections.abc import Iterator, Sequence

_MAX_LINES_IN_FIELD = 20


@functools.cache
def _quoted_field(delimiter: str) -> re.Pattern[str]:
    return re.compile(rf' *"((?:[^"]|"")*)" *(?={re.escape(delimiter)}|\Z)')


def split_fields(line: str, delimiter: str) -> tuple[list[str], bool]:
    """The fields, and whether one of them opens a quote that it does not close.

    A field counts as quoted only if it is so from end to end, with inner quotes doubled. Any other
    quote is text. The ``csv`` module would instead drop it, or swallow the lines that follow.
    """
    if '"' not in line:
        return line.split(delimiter), False
    fields, at, unclosed = [], 0, False
    while at <= len(line):
        if match := _quoted_field(delimiter).match(line, at):
            fields.append(match[1].replace('""', '"'))
            end = match.end()
        else:
            end = line.find(delimiter, at)
            end = len(line) if end < 0 else end
            fields.append(line[at:end])
            rest = line[at:].lstrip(" ")
            unclosed |= rest.startswith('"') and '"' not in rest[1:].replace('""', "")
        at = end + 1
    return fields, unclosed


def records(
    lines: Sequence[str], first: int, delimiter: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and fields from index ``first`` on, without the rows that hold nothing."""
    at = first
    while at < len(lines):
        fields, unclosed = split_fields(lines[at], delimiter)
        used = 1
        # A spreadsheet cell may hold line breaks. But a line that is a row by itself is no part
        # of one: then the quote was a stray.
        for extra in range(1, min(_MAX_LINES_IN_FIELD, len(lines) - at) if unclosed else 0):
            joined, still_open = split_fields("\n".join(lines[at : at + extra + 1]), delimiter)
            if _is_row(lines[at + extra], delimiter, width):
                break
            if not still_open:
                if len(joined) == width:
                    fields, used = joined, extra + 1
                break
        if any(field.strip() for field in fields):
            yield at + 1, fields
        at += used


def _is_row(line: str, delimiter: str, width: int) -> bool:
    fields = line.split(delimiter)
    return len(fields) >= width and any(re.search(r"\S\.\w{2,4}\W*$|/", f) for f in fields)
