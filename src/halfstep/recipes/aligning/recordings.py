"""Finding the recordings that ``align`` is given, and reading the text that each comes with."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.corpus.records import say_problems
from halfstep.data.corpus.subtitles import files as subtitle_files
from halfstep.data.corpus.subtitles.cues import Cue
from halfstep.data.text import written
from halfstep.data.text.textfile import TranscriptFiles
from halfstep.data.text.written import WrittenWord
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

Origin = Literal["transcript", "subtitles", "model-labelled"]

_TRANSCRIPT_SUFFIX = ".txt"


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
    """By the line of their cue."""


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


def tracks(recording: Recording, texts: TranscriptFiles, tier: str | None) -> list[Track]:
    """Read a recording's text. Subtitles that name channels give a track for each."""
    path = recording.text_path
    if path is None:
        return [Track(Source(recording.path), "model-labelled")]
    if not subtitle_files.is_subtitles(path):
        words = written.of_transcript(texts.read_lines(path))
        return [Track(Source(recording.path), "transcript", words)]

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


def _of_file(path: Path, text: Path | None) -> Recording:
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give a recording, or a folder of them.")
    if path.suffix.lower() == _TRANSCRIPT_SUFFIX or subtitle_files.is_subtitles(path):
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

    def find(self, recording: Path) -> Path | None:
        """Give the file of a recording's text, as talk.srt, talk.txt or talk.mp3.txt."""
        transcript = self._transcripts.get(recording.stem) or self._transcripts.get(recording.name)
        return self._subtitles.find(recording) or transcript
