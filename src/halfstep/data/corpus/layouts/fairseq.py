"""fairseq's manifests: a folder on the first line, then ``path<TAB>samples`` on each.

The transcripts are in a ``.wrd`` or ``.ltr`` file of the same name, line for line.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.corpus.lists import rows
from halfstep.data.corpus.lists.table import Row, Table
from halfstep.data.corpus.locate import has_audio_extension, manifest_folders
from halfstep.data.corpus.read_options import ReadOptions
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import Corpus
from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError

_ROW = re.compile(r"(?P<path>[^\t]*\S)(?:\t| +)\d+")
_ROWS_SAMPLED = 20
_TRANSCRIPT_SUFFIXES = (".wrd", ".ltr")  # words, or else letters with a bar after each word


def recognises(path: Path, lines: Sequence[str]) -> bool:
    """Tell whether a list has one field on its first line, and files with counts on the next."""
    matches = [_ROW.fullmatch(line.strip()) for line in lines[1:_ROWS_SAMPLED] if line.strip()]
    names = [match["path"] for match in matches if match]
    if not names or len(names) < len(matches) or "\t" in lines[0] or _ROW.fullmatch(lines[0]):
        return False
    return all(map(has_audio_extension, names)) or _transcripts_of(path) is not None


def read(path: Path, lines: Sequence[str], options: ReadOptions) -> Corpus:
    """Read a manifest with its transcripts, which must be as many."""
    listed = [(number, line) for number, line in enumerate(lines[1:], 2) if line.strip()]
    texts = _transcripts(path, len(listed), options) if options.needs_text else [""] * len(listed)
    table_rows = [
        Row(f"{path} line {number}", [_name_in(line.strip()), text])
        for (number, line), text in zip(listed, texts, strict=True)
    ]
    folders = manifest_folders(path)
    roots = [folder / lines[0].strip() for folder in folders]
    root = next(filter(Path.is_dir, roots), roots[0])
    table = Table(
        name=str(path), header=["path", "text"], rows=table_rows, folders=[root, *folders]
    )
    corpus = rows.read(table, ReadOptions(needs_text=options.needs_text))
    return corpus.read_as(Reading(source=str(path), layout="fairseq's manifest"))


def _name_in(line: str) -> str:
    match = _ROW.fullmatch(line)
    return match["path"] if match else line


def _transcripts_of(manifest: Path) -> Path | None:
    return next(filter(Path.is_file, map(manifest.with_suffix, _TRANSCRIPT_SUFFIXES)), None)


def _transcripts(manifest: Path, count: int, options: ReadOptions) -> list[str]:
    path = _transcripts_of(manifest)
    if path is None:
        raise UsageError(
            f"{manifest} is fairseq's manifest, whose second column counts samples. Put its "
            f"transcripts beside it as {manifest.stem}.wrd, with a line for each audio file."
        )
    lines = read_lines(path, options.encoding)
    if not lines[-1]:  # what follows the last line break is no line
        lines.pop()
    while len(lines) > count and not lines[-1].strip():
        lines.pop()
    if len(lines) != count:
        raise UsageError(
            f"{path} has {len(lines)} lines for the {count} audio files of {manifest}, so they "
            "cannot be paired. Write both files again."
        )
    if path.suffix == ".ltr":
        return [line.replace(" ", "").replace("|", " ") for line in lines]
    return lines
