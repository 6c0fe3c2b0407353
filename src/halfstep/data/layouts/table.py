"""Lists with a row per utterance: CSV, TSV, and LJSpeech's ``id|text|normalised text``."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.corpus import Corpus, Problem, Utterance, kind_of
from halfstep.data.layouts.delimited import records, split_fields
from halfstep.data.layouts.locate import locate
from halfstep.data.textfile import UNDECODABLE, read_lines
from halfstep.runtime.errors import UsageError

SUFFIXES = (".csv", ".tsv", ".psv", ".txt")

# Each role's column names, without case or punctuation, the preferred first.
_NAMES = {
    "path": "path audiofilepath audiopath filepath wavpath wavfilename audiofilename audiofile "
    "filename wavfile audio wav file clip recording",
    "text": "text transcript transcription sentence normalizedtext normalisedtext words wrd label",
    "id": "id uttid utteranceid utt key",
    "speaker": "speaker speakerid spk spkid speakername clientid",
    "split": "split subset set partition",
}
_DELIMITERS = "\t|;,"
_HEADER_WITHIN_LINES = 50


@dataclass(frozen=True)
class _Shape:
    delimiter: str
    columns: dict[str, int]
    width: int
    first_row: int


def _find_header(lines: Sequence[str], path: Path) -> _Shape | None:
    textless = None
    for at, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in _DELIMITERS:
            names = [re.sub(r"[\W_]", "", f.lower()) for f in split_fields(line, delimiter)[0]]
            columns = {}
            for role, known in _NAMES.items():
                if name := next((name for name in known.split() if name in names), None):
                    columns[role] = names.index(name)
            if "path" in columns and "text" not in columns and len(names) > 1:
                textless = textless or f"line {at + 1}, '{line.strip()[:80]}'"
            if "text" in columns and ("path" in columns or "id" in columns):
                columns.setdefault("path", columns.get("id", 0))
                for role in ("path", "text"):
                    if names.count(names[columns[role]]) > 1:
                        raise UsageError(
                            f"{path} line {at + 1} has two columns named "
                            f"'{names[columns[role]]}'. Rename the one that is not meant."
                        )
                return _Shape(delimiter, columns, len(names), at + 1)
    if textless:
        raise UsageError(
            f"The header of {path} ({textless}) has no column of transcripts. Name that one 'text'."
        )
    return None


def _guess_shape(lines: Sequence[str], folders: Sequence[Path]) -> _Shape | None:
    """Without a header, the rows must be ``audio, text``, or LJSpeech's."""
    for at, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in _DELIMITERS:
            fields = split_fields(line, delimiter)[0]
            if len(fields) > 1 and fields[0].strip() and _exists(locate(fields[0], folders)):
                rows = [row for row in lines[at : at + 200] if row.strip(delimiter + " ")]
                narrowest = min(len(split_fields(row, delimiter)[0]) for row in rows)
                if delimiter == "|" or narrowest <= 2:
                    # Earlier lines may be rows whose audio is missing, and must then be named.
                    first = next(i for i, row in enumerate(lines) if delimiter in row)
                    return _Shape(delimiter, {"path": 0, "text": 1}, 2, first)
    return None


def _exists(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False


def read(path: Path, split: str | None = None) -> Corpus:
    lines = read_lines(path)
    folders = [path.parent, *(path.parent / name for name in ("wavs", "clips", "audio", "wav"))]
    folders = [folder for folder in folders if folder.is_dir()]
    shape = _find_header(lines, path)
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
    corpus = Corpus()
    for number, fields in rows:
        if fields == header or (fields[0].startswith("#") and len(fields) == 1):
            continue
        found_row = _utterance(fields, shape, folders, split)
        if isinstance(found_row, Utterance):
            corpus.utterances.append(found_row)
        else:
            corpus.problems.append(Problem(f"{path} line {number}", found_row, split))
    return corpus


def _ljspeech_rows(lines: Sequence[str], first: int) -> Iterable[tuple[int, list[str]]]:
    """Quotes are ordinary characters here. The last text is the one with numbers spelled out."""
    for number, line in enumerate(lines[first:], first + 1):
        if line.strip("| \t"):
            name, *rest = line.split("|")
            texts = [text for text in rest if text.strip()]
            worded = [text for text in texts if not text.strip().isdigit()]  # not a speaker number
            yield number, [name, *(worded or texts or rest)[-1:]]


def _utterance(
    fields: list[str], shape: _Shape, folders: Sequence[Path], split: str | None
) -> Utterance | str:
    """The row's utterance, or why it has none."""
    columns, text_at = shape.columns, shape.columns["text"]
    while len(fields) > shape.width and not fields[-1].strip():
        fields.pop()
    if (surplus := len(fields) - shape.width) > 0:  # only a transcript holds bare delimiters
        text = shape.delimiter.join(fields[text_at : text_at + surplus + 1])
        fields[text_at : text_at + surplus + 1] = [text]
    if len(fields) <= max(columns["path"], text_at):
        return f"it has {len(fields)} of {shape.width} fields: '{fields[0].strip()[:60]}'"
    row = {role: fields[at].strip() for role, at in columns.items() if at < len(fields)}
    if not row["path"]:
        return "it names no audio file"
    if UNDECODABLE in row["text"]:
        return f"the text of {row['path']} has bytes that are not text in UTF-8"
    audio = locate(row["path"], folders)
    if row.get("split"):
        split = row["split"].lower()
        if not kind_of(split):
            return f"its split '{split}' is none of train, dev and test"
    name = row.get("id") or (audio.stem if _exists(audio) or audio.suffix else audio.name)
    speaker = unicodedata.normalize("NFC", row.get("speaker", ""))
    return Utterance(name, audio, row["text"], speaker or None, split)
