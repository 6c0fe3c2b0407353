"""Text lists with a row per utterance: CSV, TSV, and LJSpeech's ``id|text|normalised text``."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.audio import EXTENSIONS
from halfstep.data.corpus.layouts import columns
from halfstep.data.corpus.layouts.delimited import Record, records, split_fields
from halfstep.data.corpus.layouts.locate import is_file, list_folders, locate
from halfstep.data.corpus.layouts.rows import Row, corpus_from_rows
from halfstep.data.corpus.records import Corpus
from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError

DELIMITED_SUFFIXES = (".csv", ".tsv", ".psv")
SUFFIXES = (*DELIMITED_SUFFIXES, ".txt")

_DELIMITERS = "\t|;,"
_ROWS_SAMPLED = 200


@dataclass(frozen=True)
class _Format:
    """How one list is laid out."""

    delimiter: str
    roles: columns.Roles
    width: int
    """The number of fields in a row."""
    first_row: int
    """The index of the first line that may hold an utterance."""
    header: list[str] | None = None


def read(path: Path, needs_text: bool = True, encoding: str | None = None) -> Corpus:
    """Read a list by its header, or by a guess if it has none."""
    lines = read_lines(path, encoding)
    folders = list_folders(path)
    form = _format_from_header(lines, path, needs_text) or _guess_format(lines, folders)
    if form is None:
        first = next((line.strip() for line in lines if line.strip()), None)
        cause = f"its first line is '{first[:80]}'" if first else "it is empty"
        raise UsageError(
            f"{path} is not a list of utterances: {cause}. Give it a header with the columns "
            "'path' and 'text', and paths that are absolute or relative to the list."
        )

    if form.header is None and form.delimiter == "|":
        all_records = _pipe_records(lines, form.first_row)
    else:
        all_records = records(lines, form.first_row, form.delimiter, form.width)
    rows = []
    for line_number, fields in all_records:
        is_comment = len(fields) == 1 and fields[0].startswith("#")
        is_repeated_header = fields == form.header
        if not is_comment and not is_repeated_header:
            rows.append((f"{path} line {line_number}", _row(fields, form)))
    return corpus_from_rows(rows, folders)


def _format_from_header(lines: Sequence[str], path: Path, needs_text: bool) -> _Format | None:
    header_without_text = None
    for number, line in enumerate(lines[: columns.HEADER_WITHIN_ROWS], 1):
        for delimiter in _DELIMITERS:
            names = split_fields(line, delimiter)
            roles = columns.parse_header(names, f"{path} line {number}", needs_text)
            if roles:
                return _Format(delimiter, roles, width=len(names), first_row=number, header=names)
            if not header_without_text and len(names) > 1 and "path" in columns.roles_of(names):
                header_without_text = f"line {number}, '{line.strip()[:80]}'"
    if header_without_text:
        raise columns.no_transcripts_error(path, header_without_text)
    return None


def _guess_format(lines: Sequence[str], folders: Sequence[Path]) -> _Format | None:
    """Find the delimiter of a list without a header: rows of ``audio, text``, or LJSpeech's."""
    for index, line in enumerate(lines[: columns.HEADER_WITHIN_ROWS]):
        for delimiter in _DELIMITERS:
            fields = _from_sv2tts(split_fields(line, delimiter))
            if len(fields) < 2 or not fields[0].strip() or not is_file(locate(fields[0], folders)):
                continue
            sample = lines[index : index + _ROWS_SAMPLED]
            filled = [row for row in sample if row.strip(delimiter + " ")]
            narrowest = min(len(split_fields(row, delimiter)) for row in filled)
            if delimiter == "|" or narrowest <= 2:
                # Earlier lines may be rows whose audio is missing, and must then be named.
                first_row = next(at for at, row in enumerate(lines) if delimiter in row)
                return _Format(delimiter, {"path": 0, "text": 1}, width=2, first_row=first_row)
    return None


def _from_sv2tts(fields: list[str]) -> list[str]:
    """Reduce SV2TTS's ``audio.npy|mel.npy|embedding.npy|samples|frames|text`` to mel and text."""
    is_sv2tts = len(fields) >= 6 and all(field.endswith(".npy") for field in fields[:3])
    return [fields[1], "|".join(fields[5:])] if is_sv2tts else fields


def _pipe_records(lines: Sequence[str], first: int) -> Iterator[Record]:
    """Yield the name and the transcript of rows like LJSpeech's, in which quotes are text."""
    for number, line in enumerate(lines[first:], first + 1):
        if not line.strip("| \t"):
            continue
        name, *rest = _from_sv2tts(line.split("|"))
        fields = [name, _choose_transcript(name, rest)] if rest else [name]
        yield Record(number, fields)


def _choose_transcript(name: str, fields: list[str]) -> str:
    """Choose the last field that reads as text: in LJSpeech, it has the numbers spelled out."""
    filled = [field for field in fields if field.strip()]
    worded = [field for field in filled if not field.strip().isdigit()]  # not a speaker's number
    names_a_file = Path(name.strip()).suffix.lower() in (*EXTENSIONS, ".npy")
    if names_a_file:  # such lists may hold a speaker's name too
        worded.sort(key=_likeness_to_sentence)
    return (worded or filled or fields)[-1]


def _likeness_to_sentence(field: str) -> tuple[bool, bool]:
    has_several_words = " " in field.strip()
    looks_like_id = re.search(r"[\d_]", field)
    return has_several_words, not looks_like_id


def _row(fields: list[str], form: _Format) -> Row | str:
    """Assign the fields to their roles, or say why that cannot be done."""
    text_column = form.roles.get("text", form.roles["path"])
    while len(fields) > form.width and not fields[-1].strip():
        fields.pop()
    surplus = len(fields) - form.width
    if surplus > 0:  # only a transcript holds bare delimiters
        text_fields = slice(text_column, text_column + surplus + 1)
        fields[text_fields] = [form.delimiter.join(fields[text_fields])]
    if len(fields) <= max(form.roles["path"], text_column):
        return f"it has {len(fields)} of {form.width} fields: '{fields[0].strip()[:60]}'"
    return {role: fields[column] for role, column in form.roles.items() if column < len(fields)}
