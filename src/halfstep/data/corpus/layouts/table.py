"""Text lists with a row per utterance: CSV, TSV, and LJSpeech's ``id|text|normalised text``."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.audio import EXTENSIONS
from halfstep.data.corpus.layouts import columns
from halfstep.data.corpus.layouts.delimited import records, split_fields
from halfstep.data.corpus.layouts.locate import beside, exists, locate
from halfstep.data.corpus.utterance import Corpus
from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError

SUFFIXES = (".csv", ".tsv", ".psv", ".txt")

_DELIMITERS = "\t|;,"


@dataclass(frozen=True)
class _Shape:
    delimiter: str
    columns: dict[str, int]
    width: int
    first_row: int


def _find_header(lines: Sequence[str], path: Path, needs_text: bool) -> _Shape | None:
    textless = None
    for at, line in enumerate(lines[: columns.HEADER_WITHIN_ROWS]):
        for delimiter in _DELIMITERS:
            names = split_fields(line, delimiter)[0]
            if found := columns.header(names, f"{path} line {at + 1}", needs_text):
                return _Shape(delimiter, found, len(names), at + 1)
            if "path" in columns.roles(names) and len(names) > 1:
                textless = textless or f"line {at + 1}, '{line.strip()[:80]}'"
    if textless:
        raise columns.no_transcripts(path, textless)
    return None


def _guess_shape(lines: Sequence[str], folders: Sequence[Path]) -> _Shape | None:
    """Without a header, the rows must be ``audio, text``, or LJSpeech's."""
    for at, line in enumerate(lines[: columns.HEADER_WITHIN_ROWS]):
        for delimiter in _DELIMITERS:
            fields = _mel_first(split_fields(line, delimiter)[0])
            if len(fields) > 1 and fields[0].strip() and exists(locate(fields[0], folders)):
                rows = [row for row in lines[at : at + 200] if row.strip(delimiter + " ")]
                narrowest = min(len(split_fields(row, delimiter)[0]) for row in rows)
                if delimiter == "|" or narrowest <= 2:
                    # Earlier lines may be rows whose audio is missing, and must then be named.
                    first = next(i for i, row in enumerate(lines) if delimiter in row)
                    return _Shape(delimiter, {"path": 0, "text": 1}, 2, first)
    return None


def _mel_first(fields: list[str]) -> list[str]:
    """SV2TTS's rows are ``audio.npy|mel.npy|embedding.npy|samples|frames|text``."""
    is_sv2tts = len(fields) >= 6 and all(field.endswith(".npy") for field in fields[:3])
    return [fields[1], "|".join(fields[5:])] if is_sv2tts else fields


def read(path: Path, needs_text: bool = True, encoding: str | None = None) -> Corpus:
    lines, folders = read_lines(path, encoding), beside(path)
    shape = _find_header(lines, path, needs_text)
    headless = shape is None
    if (shape := shape or _guess_shape(lines, folders)) is None:
        first = next((line.strip() for line in lines if line.strip()), None)
        found = f"its first line is '{first[:80]}'" if first else "it is empty"
        raise UsageError(
            f"{path} is not a list of utterances: {found}. Give it a header with the columns "
            "'path' and 'text', and paths that are absolute or relative to the list."
        )
    rows: Iterable[tuple[int, list[str]]]
    if headless and shape.delimiter == "|":
        rows = _ljspeech_rows(lines, shape.first_row)
    else:
        rows = records(lines, shape.first_row, shape.delimiter, shape.width)
    header = [] if headless else split_fields(lines[shape.first_row - 1], shape.delimiter)[0]
    kept = (r for r in rows if r[1] != header and not (len(r[1]) == 1 and r[1][0].startswith("#")))
    return columns.corpus(((f"{path} line {n}", _row(row, shape)) for n, row in kept), folders)


def _ljspeech_rows(lines: Sequence[str], first: int) -> Iterable[tuple[int, list[str]]]:
    """Quotes are ordinary characters here. The last text is the one with numbers spelled out."""
    for number, line in enumerate(lines[first:], first + 1):
        if line.strip("| \t"):
            name, *rest = _mel_first(line.split("|"))
            texts = [text for text in rest if text.strip()]
            worded = [text for text in texts if not text.strip().isdigit()]  # not a speaker number
            if Path(name.strip()).suffix.lower() in (*EXTENSIONS, ".npy"):  # nor a speaker's name
                worded.sort(key=lambda text: (" " in text.strip(), not re.search(r"[\d_]", text)))
            yield number, [name, *(worded or texts or rest)[-1:]]


def _row(fields: list[str], shape: _Shape) -> columns.Row | str:
    text_at = shape.columns.get("text", shape.columns["path"])
    while len(fields) > shape.width and not fields[-1].strip():
        fields.pop()
    if (surplus := len(fields) - shape.width) > 0:  # only a transcript holds bare delimiters
        text = shape.delimiter.join(fields[text_at : text_at + surplus + 1])
        fields[text_at : text_at + surplus + 1] = [text]
    if len(fields) <= max(shape.columns["path"], text_at):
        return f"it has {len(fields)} of {shape.width} fields: '{fields[0].strip()[:60]}'"
    return {role: fields[at] for role, at in shape.columns.items() if at < len(fields)}
