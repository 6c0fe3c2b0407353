"""Text lists with a row for each utterance: CSV, TSV, and ``id|text`` as in LJSpeech."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.corpus.lists import headers, spaced
from halfstep.data.corpus.lists.delimited import PUNCTUATION, Record, records, split_fields
from halfstep.data.corpus.lists.table import MAX_COLUMNS, Row, Table
from halfstep.data.corpus.locate import AudioFinder, list_folders
from halfstep.data.corpus.read_options import ReadOptions
from halfstep.data.corpus.reading import quote
from halfstep.runtime.errors import UsageError

DELIMITED_SUFFIXES = (".csv", ".tsv", ".psv")
PLAIN_SUFFIXES = (".txt", ".list", ".lst")
"""Of files that may be a list, or anything else."""

_DELIMITERS = "\t|;,"
_SPACE = " "
"""Stands for any white space."""
# A cell that a CSV writer has quoted, since it has a doubled quote or a line break.
_ESCAPED_CELL = re.compile(r'\|"[^"|]*+""[^|\n]|(?:^|\|)"[^"|\n]*+\n[^"|]*+"(?:\||$)', re.MULTILINE)


class NotAList(UsageError):
    """A text file has neither a header nor a row that names audio."""


@dataclass(frozen=True, kw_only=True)
class _Start:
    """The line by which a list is recognised: its header, or its first row that names audio."""

    index: int
    delimiter: str
    fields: list[str]


def parse(path: Path, lines: Sequence[str], options: ReadOptions) -> Table:
    """Find a list's delimiter and its header, if it has one, and split its lines into rows."""
    folders = list_folders(path)
    top = lines[: headers.HEADER_WITHIN_ROWS]
    header = next((row for row in _splits(top) if headers.is_full_header(row.fields)), None)
    first = None if header else _first_row(top, AudioFinder(folders))
    header = header or _header_above(top, first, options)
    if not first and "path" in options.columns:
        first = next(_splits(top), None)

    if header:
        names: list[str] | None = header.fields
        delimiter = header.delimiter
        found = list(records(lines, header.index + 1, delimiter, len(header.fields)))
    elif first:
        names = headers.of_well_known_list(first.fields)
        delimiter = first.delimiter
        found = _records_without_header(lines, first, options)
    else:
        line = next((line for line in lines if line.strip()), None)
        cause = f"no row names an audio file that exists. Its first line is {quote(line)}"
        raise NotAList(
            f"{path} is not a list of utterances: {cause if line else 'it is empty'}. Give it a "
            "header with the columns 'path' and 'text', and paths that are absolute or relative "
            "to the list."
        )
    rows = [
        Row(f"{path} line {number}", fields)
        for number, fields in found
        if fields != names and not _is_comment(fields)
    ]
    return Table(name=str(path), header=names, rows=rows, folders=folders, delimiter=delimiter)


def _splits(lines: Sequence[str]) -> Iterator[_Start]:
    """Yield each line as each delimiter that it has would split it."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            fields = split_fields(line, delimiter)
            if len(fields) > 1:
                yield _Start(index=index, delimiter=delimiter, fields=fields)


def _first_row(lines: Sequence[str], finder: AudioFinder) -> _Start | None:
    """Find the first row that names audio: with any delimiter, or else with a space after it."""
    first = next((row for row in _splits(lines) if _names_audio(row, finder)), None)
    if first and first.delimiter == ";":
        # "Yes; no,a.wav" ends in a file's name by either mark, so the other lines decide.
        fields = split_fields(lines[first.index], ",")
        by_comma = _Start(index=first.index, delimiter=",", fields=fields)
        if _lines_with(",", lines) > _lines_with(";", lines) and _names_audio(by_comma, finder):
            return by_comma
    if first:
        return first
    for index, line in enumerate(lines):
        count = spaced.fields_up_to_audio(line)
        fields = spaced.split(line, count)
        if finder.names_audio(fields[count - 1]):
            return _Start(index=index, delimiter=_SPACE, fields=fields)
    return None


def _names_audio(row: _Start, finder: AudioFinder) -> bool:
    # A field with another delimiter in it has not been split by the right one.
    names = [field for field in row.fields[:MAX_COLUMNS] if not re.search("[\t|]", field)]
    return any(map(finder.names_audio, names))


def _lines_with(delimiter: str, lines: Sequence[str]) -> int:
    return sum(1 for line in lines if delimiter in line)


def _header_above(
    lines: Sequence[str], first: _Start | None, options: ReadOptions
) -> _Start | None:
    """Find a header that lacks the usual name of the audio or the text, above the first row."""
    above = list(_splits(lines))
    if first:
        above = [row for row in above if row.index < first.index]
        above = [row for row in above if row.delimiter == first.delimiter]
    first_row = first.fields if first else None
    index = headers.find_above([row.fields for row in above], first_row, options.columns)
    return None if index is None else above[index]


def _spaced_fields(lines: Sequence[str], first_line: str, options: ReadOptions) -> int:
    """Count the fields before the text, in a list that has only spaces between them."""
    up_to_audio = spaced.fields_up_to_audio(first_line)
    chosen = options.columns.get("text", "")
    if chosen.isdecimal() and int(chosen) > up_to_audio:
        return int(chosen) - 1
    count = spaced.fields_before_text(lines, up_to_audio)
    spaced.refuse_names_before_text(lines, up_to_audio, count)
    return count


def _records_without_header(
    lines: Sequence[str], first: _Start, options: ReadOptions
) -> list[Record]:
    """Split the lines of a list that has no header. Titles above it are dropped."""
    delimiter = first.delimiter
    has_quoted_name = first.fields[0] != lines[first.index].split(delimiter)[0]
    is_quoted = has_quoted_name or _ESCAPED_CELL.search("\n".join(lines))
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip("| \t")]
    if delimiter == _SPACE:
        count = _spaced_fields([line for _, line in numbered], lines[first.index], options)
        found = [Record(number, spaced.split(line, count)) for number, line in numbered]
    elif delimiter == "|" and not is_quoted:  # LJSpeech's quotes are text
        found = [Record(number, line.split("|")) for number, line in numbered]
    else:
        found = list(records(lines, 0, delimiter, len(first.fields)))

    # Earlier lines may be rows whose audio is missing, and must then be named.
    found = [
        row for row in found if row.line_number > first.index or headers.filled(row.fields) > 1
    ]
    if delimiter not in PUNCTUATION or _has_padded_columns(first, found):
        return found
    return [Record(number, _with_clauses_joined(fields, delimiter)) for number, fields in found]


def _has_padded_columns(first: _Start, found: Sequence[Record]) -> bool:
    """Tell whether the list has three or more columns, with a space after each delimiter."""
    narrowest = min(len(row.fields) for row in found if len(row.fields) > 1)
    return narrowest > 2 and all(field.startswith(" ") for field in first.fields[1:])


def _with_clauses_joined(fields: list[str], delimiter: str) -> list[str]:
    """Undo the splits after the first that a space follows, since that is how sentences go on."""
    clauses = [[field] for field in fields[:2]]
    for field in fields[2:]:
        if field.startswith(" "):
            clauses[-1].append(field)
        else:
            clauses.append([field])
    return [delimiter.join(parts) for parts in clauses]


def _is_comment(fields: Sequence[str]) -> bool:
    return len(fields) == 1 and fields[0].startswith("#")
