"""NIST's STM transcripts, as in TED-LIUM: ``recording channel speaker start end <labels> text``."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.corpus.lists.times import parse_seconds
from halfstep.data.corpus.reading import quote
from halfstep.data.corpus.records import BadRow
from halfstep.data.corpus.subtitles.cues import Cue, Subtitles

SUFFIX = ".stm"

_CHANNELS = {"1": 0, "A": 0, "2": 1, "B": 1}
_NOT_SPEECH = "ignore_time_segment_in_scoring"
_LABELS = re.compile(r"^<[^ >,]*+,[^ >]*+>|^<[oO]>")
# TED-LIUM 1 and 2 number a word's pronunciation, and end a line with the segment's name.
_ALIGNMENT_MARKS = re.compile(r"(?<=\S)\(\d\)|\([^ ()]++\)$(?<=\d\))")
_SPACE_BEFORE_SUFFIX = re.compile(r" (?='(?:s|t|re|ve|ll|d|m)\b)")  # as in "it 's"


@dataclass(frozen=True)
class Segment:
    """A line of an STM file, which may describe many recordings."""

    id: str
    recording: str
    cue: Cue


def segments(lines: Sequence[str], subtitles: Subtitles) -> Iterator[Segment]:
    """Yield the segments, but not the gaps. Bad lines become problems of ``subtitles``."""
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith(";;") or _NOT_SPEECH in line.lower():
            continue
        try:
            yield _segment(line, number)
        except BadRow as cause:
            subtitles.add_problem(number, cause)


def parse(path: Path, lines: Sequence[str], recording: Path) -> Subtitles:
    """Read the cues of one recording. A file that describes only one may call it anything."""
    subtitles = Subtitles(path)
    found = [segment for segment in segments(lines, subtitles) if segment.cue.text]
    if len({segment.recording for segment in found}) > 1:
        found = [one for one in found if one.recording in (recording.stem, recording.name)]
    subtitles.cues = sorted((segment.cue for segment in found), key=lambda cue: cue.start)
    return subtitles


def _segment(line: str, number: int) -> Segment:
    try:
        recording, channel, speaker, start_field, end_field, *words = line.split()
        start = parse_seconds(start_field)
        end = parse_seconds(end_field)
    except ValueError:
        raise BadRow(f"it is not 'recording channel speaker start end': {quote(line)}") from None

    text = _ALIGNMENT_MARKS.sub("", _LABELS.sub("", " ".join(words)))
    text = _SPACE_BEFORE_SUFFIX.sub("", text).strip()
    cue = Cue(start, end, text, number, speaker, _CHANNELS.get(channel))
    side = f"-{channel}" if cue.channel else ""
    return Segment(f"{recording}{side}-{start_field}", recording, cue)
