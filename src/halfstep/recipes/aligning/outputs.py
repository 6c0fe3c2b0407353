"""The files that ``align`` writes: the list, what was left out, word times, and the page."""

import csv
import hashlib
import heapq
import io
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from halfstep.decoding.alignment.outcome import LeftOut, Outcome, Segment
from halfstep.recipes.aligning import store
from halfstep.recipes.aligning.recordings import Recording, Track
from halfstep.report.html import listening
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files
from halfstep.runtime.system.console import printable

_COLUMNS = ("path", "start", "end", "text", "confidence", "origin", "speaker", "channel_from_1")
_WORD_COLUMNS = ("path", "start", "end", "word")
_DELIMITERS = {".tsv": "\t", ".csv": ","}
_MAX_QUOTED_CHARACTERS = 200

Row = Sequence[str]


class Outputs:
    """Gathers the outcomes of all recordings, and writes the files at the end."""

    def __init__(self, list_path: Path, words_path: Path | None) -> None:
        """Refuse files that cannot be written, or whose content would be lost."""
        self.list_path = list_path
        self.words_path = words_path
        for path, flag in ((list_path, "--out"), (words_path, "--words")):
            if path and path.suffix.lower() not in _DELIMITERS:
                raise UsageError(f"{flag} is a .tsv or a .csv file, such as list.tsv, not {path}.")
        self.page_path = list_path.with_suffix(".html")
        self.log_path = list_path.with_suffix(".left_out.log")
        self._require_all_replaceable()
        if words_path and words_path.resolve() == list_path.resolve():
            raise UsageError("--words and --out name the same file. Give each its own.")

        self.rows: list[Row] = []
        self.seconds = 0.0
        self.model_labelled = 0
        self.left_out: list[str] = []
        """A line for each part or recording."""
        self._word_rows: list[Row] = []
        self._least_confident: list[listening.Excerpt] = []

    def add(self, recording: Recording, track: Track, outcome: Outcome) -> None:
        """Take a track's segments, and what it leaves out."""
        path = _as_listed(recording.path, self.list_path)
        self.rows += [_row(path, track, segment) for segment in outcome.segments]
        self.seconds += sum(segment.end - segment.start for segment in outcome.segments)
        if track.origin == "model-labelled":
            self.model_labelled += len(outcome.segments)
        self.left_out += [_describe(recording, part) for part in outcome.left_out]
        if self.words_path:
            path = _as_listed(recording.path, self.words_path)
            words = [word for segment in outcome.segments for word in segment.words]
            self._word_rows += [(path, f"{w.start:.3f}", f"{w.end:.3f}", w.text) for w in words]

        excerpts = [
            listening.Excerpt(
                confidence=segment.confidence,
                source=replace(track.source, start=segment.start, end=segment.end),
                text=segment.text,
                origin=track.origin,
            )
            for segment in outcome.segments
        ]
        self._least_confident = heapq.nsmallest(
            listening.EXCERPTS, self._least_confident + excerpts, key=lambda each: each.confidence
        )

    def write(self) -> None:
        """Write all files. The list comes last, so it is there only if the work is complete."""
        self._require_all_replaceable()  # an earlier list may have been edited meanwhile
        log = "".join(f"{printable(line)}\n" for line in self.left_out)
        _write(self.log_path, log.encode(errors="replace"), "--out")
        view = listening.View(self.list_path.name, len(self.rows), self.seconds, self.left_out)
        _write(self.page_path, listening.page(view, self._least_confident), "--out")
        if self.words_path:
            table = _table(self.words_path, _WORD_COLUMNS, self._word_rows)
            _write(self.words_path, table, "--words")
        _write(self.list_path, _table(self.list_path, _COLUMNS, self.rows), "--out")

    def _require_all_replaceable(self) -> None:
        for path in (self.list_path, self.page_path, self.log_path):
            _require_replaceable(path, "--out")
        if self.words_path:
            _require_replaceable(self.words_path, "--words")


def _row(path: str, track: Track, segment: Segment) -> Row:
    channel = track.source.channel
    return (
        path,
        f"{segment.start:.3f}",
        f"{segment.end:.3f}",
        segment.text,
        f"{segment.confidence:.3f}",
        track.origin,
        track.speakers.get(segment.line or 0) or "",
        "" if channel is None else str(channel + 1),
    )


def _as_listed(recording: Path, list_path: Path) -> str:
    """Name a recording from the list's folder if it is in there, so that they can move together."""
    folder = list_path.absolute().parent.resolve()
    path = recording.absolute().parent.resolve() / recording.name
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


def _describe(recording: Recording, part: LeftOut) -> str:
    place = f"{recording.path} at {listening.clock(part.start)}"
    if part.end > part.start:
        place += f" to {listening.clock(part.end)}"
    if recording.text_path and part.line:
        place += f", {recording.text_path.name} line {part.line}"
    text = part.text
    if len(text) > _MAX_QUOTED_CHARACTERS:
        half = _MAX_QUOTED_CHARACTERS // 2
        text = f"{text[:half]} ... {text[-half:]}"
    return f"{place}: {part.cause}: {text}" if text else f"{place}: {part.cause}"


def _table(path: Path, header: Row, rows: Iterable[Row]) -> bytes:
    """Format rows as the file's name asks, without the columns that are empty."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=_DELIMITERS[path.suffix.lower()], lineterminator="\n")
    writer.writerows(zip(*columns, strict=True))
    return text.getvalue().encode(errors="surrogateescape")


def _receipt(content: bytes) -> Path:
    """Give the file that shows that ``align`` wrote this content, and that nobody has edited it."""
    return store.path_for(".written", hashlib.sha256(content).hexdigest())


def _require_replaceable(path: Path, flag: str) -> None:
    files.require_writable(path, flag)
    if path.exists() and not _receipt(path.read_bytes()).exists():
        raise UsageError(
            f"{path} exists, and may hold edits: the cache has no record that 'halfstep align' "
            f"wrote it so. Remove it, or give another {flag}."
        )


def _write(path: Path, content: bytes, flag: str) -> None:
    _receipt(content).touch()
    files.write_output(path, content, flag)
