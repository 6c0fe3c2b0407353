"""Finding the recordings that ``align`` is given, and reading the text that each comes with."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.corpus.records import say_problems
from halfstep.data.corpus.subtitles import files as subtitle_files
from halfstep.data.corpus.subtitles import transcript
from halfstep.data.corpus.subtitles.cues import Cue
from halfstep.data.text import written
from halfstep.data.text.textfile import TranscriptFiles
from halfstep.data.text.written import Break, WrittenWord
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files
from halfstep.runtime.system.console import say, warn

Origin = Literal["transcript", "subtitles", "model-labelled"]

_TRANSCRIPT_SUFFIX = ".txt"
_TEXT_SUFFIXES = (
    *subtitle_files.SUFFIXES,
    *(".ass", ".eaf", ".sbv", ".ssa", ".sub", ".trs", ".ttml"),
    *(".doc", ".docx", ".epub", ".lab", ".md", ".odt", ".pdf", ".rtf", ".txt"),
)
"""Of the files that people keep a recording's text in, whether or not they can be read."""


class Recording(NamedTuple):
    """An audio or video file, and the file of its text if it has one."""

    path: Path
    text_path: Path | None


@dataclass(frozen=True)
class Track:
    """A recording, or one channel of it, with its text."""

    source: Source
    origin: Origin
    words: Sequence[WrittenWord] = ()
    speakers: dict[int, str | None] = field(default_factory=dict)
    """By the line of the text."""


def find(inputs: Sequence[Path], text: Path | None) -> list[Recording]:
    """List the files that are given, and those in and below the folders, each with its text."""
    if text:
        if len(inputs) > 1 or inputs[0].is_dir():
            raise UsageError("--text is for one recording. Put each one's text beside it instead.")
        if not text.is_file():
            raise UsageError(f"{text} is not a file. Give --text a transcript or subtitles.")
    found: dict[Path, Recording] = {}
    for given in inputs:
        for recording in _in_folder(given) if given.is_dir() else [_of_file(given, text)]:
            found.setdefault(recording.path.resolve(), recording)
    if not found:
        raise UsageError(f"There is no audio or video file in {inputs[0]}. Give another folder.")
    return list(found.values())


def tracks(
    recording: Recording, texts: TranscriptFiles, tier: str | None, *, verbatim: bool
) -> list[Track]:
    """Read a recording's text. Subtitles that name channels give a track for each."""
    path = recording.text_path
    if path is None:
        return [Track(Source(recording.path), "model-labelled")]
    if not subtitle_files.is_subtitles(path):
        return [_of_transcript(recording.path, texts.read_lines(path), verbatim)]

    subtitles = subtitle_files.read(path, recording.path, texts, tier)
    for note in subtitles.notes:
        say(note)
    say_problems(subtitles.problems, rest=f"'halfstep check {path.parent}' names them.")
    by_channel: dict[int | None, list[Cue]] = {}
    for cue in subtitles.cues:
        by_channel.setdefault(cue.channel, []).append(cue)
    return [
        Track(
            source=Source(recording.path, channel=channel),
            origin="subtitles",
            words=written.of_cues((cue.line, cue.text) for cue in cues),
            speakers={cue.line: cue.speaker for cue in cues},
        )
        for channel, cues in (by_channel or {None: []}).items()
    ]


def _of_transcript(path: Path, lines: Sequence[str], verbatim: bool) -> Track:
    """Read a plain text. A speaker's turn ends a segment, as a cue does."""
    text = transcript.Transcript(list(lines)) if verbatim else transcript.parse(lines)
    if text.notes:
        say(f"The text of {path}: {' '.join(text.notes)} --verbatim keeps it as it is.")
    words = written.of_transcript(text.lines)
    for word, following in itertools.pairwise(words):
        if text.speakers.get(word.line) != text.speakers.get(following.line):
            word.break_after = Break.CUE
    return Track(Source(path), "transcript", words, text.speakers)


def _of_file(path: Path, text: Path | None) -> Recording:
    if files.is_missing(path):
        raise UsageError(f"{path} does not exist. Give a recording, or a folder of them.")
    if _is_readable_text(path):
        raise UsageError(
            f"{path} is a text. Give the recording, and its text beside it or as --text."
        )
    return Recording(path, text or _TextFinder(list(path.parent.iterdir())).find(path))


def _in_folder(folder: Path) -> Iterator[Recording]:
    """Find the recordings. Of a video and the audio that was taken from it, only the audio."""
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        finder = _TextFinder(paths)
        by_stem: dict[str, list[Path]] = {}
        for path in paths:
            if path.suffix.lower() in audio.EXTENSIONS:
                by_stem.setdefault(path.stem, []).append(path)
        for same_name in by_stem.values():
            path = min(same_name, key=lambda path: audio.EXTENSIONS.index(path.suffix.lower()))
            if len(same_name) > 1:
                say(f"Of {', '.join(each.name for each in same_name)}, only {path} is used.")
            yield Recording(path, finder.find(path))


class _TextFinder:
    """Pairs recordings with texts among the files of one folder. Subtitles come first."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._subtitles = subtitle_files.SubtitleFinder(paths)
        self._transcripts = {
            path.stem: path for path in paths if path.suffix.lower() == _TRANSCRIPT_SUFFIX
        }
        self._texts = [path for path in paths if path.suffix.lower() in _TEXT_SUFFIXES]
        self._recorded = {path.stem for path in paths if path.suffix.lower() in audio.EXTENSIONS}

    def find(self, recording: Path) -> Path | None:
        """Give the file of a recording's text, as talk.srt, talk.txt or talk.mp3.txt.

        If there is none, a file that looks as if it was meant for one is named.
        """
        plain = self._transcripts.get(recording.stem) or self._transcripts.get(recording.name)
        found = self._subtitles.find(recording) or plain
        if found is None:
            self._name_unused_text(recording)
        return found

    def _name_unused_text(self, recording: Path) -> None:
        like_its_name = re.compile(rf"{re.escape(recording.stem)}[\W_]+[^\W\d_]", re.IGNORECASE)
        for path in self._texts:
            is_anothers = path.stem != recording.stem and path.stem in self._recorded
            if not is_anothers and like_its_name.match(path.name):
                warn(
                    f"{path} is not read, so the model writes a text for {recording.name}. If it "
                    f"is the recording's text, {_how_to_use(path, recording.stem)}."
                )
                return


def _how_to_use(text: Path, stem: str) -> str:
    if _is_readable_text(text):
        return f"rename it to {stem}{text.suffix}, or give it as --text"
    return f"save it as plain text in {stem}.txt, or as subtitles in {stem}.srt"


def _is_readable_text(path: Path) -> bool:
    return path.suffix.lower() == _TRANSCRIPT_SUFFIX or subtitle_files.is_subtitles(path)
