"""Long recordings with subtitles of the same names. Each cue is an utterance."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.audio import EXTENSIONS
from halfstep.data.audio.source import Source
from halfstep.data.corpus.read_options import ReadOptions
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import Corpus, Utterance
from halfstep.data.corpus.subtitles import files
from halfstep.data.corpus.subtitles.cues import Cue
from halfstep.data.text.textfile import TranscriptFiles
from halfstep.runtime.errors import UsageError

LAYOUT = "recordings with subtitles"

_NOTABLE_OVERLAP_SECONDS = 0.3
# Such a label means another person in each recording.
_ANONYMOUS = re.compile(r"(?:speaker|spk|s|voice|unknown)?[ _#-]?(?:\d{1,2}|[a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Recording:
    """An audio or video file, and its subtitles."""

    name: str
    path: Path
    subtitles: Path
    speaker: str | None = None
    """Of the cues that name none."""


def read(recordings: Sequence[Recording], source: Path, options: ReadOptions) -> Corpus:
    """Read the cues of recordings. ``source`` is what the user named."""
    texts = TranscriptFiles([one.subtitles for one in recordings], source, options.encoding)
    corpus = Corpus()
    notes = []
    overlapping = 0
    for recording in _one_for_each_subtitles(recordings):
        try:
            subtitles = files.read(
                recording.subtitles, recording.path, texts, tier=options.columns.get("text")
            )
        except UsageError as error:
            corpus.add_problem(recording.name, str(error).rstrip("."))
            continue
        if not subtitles.cues and not subtitles.problems:
            corpus.add_problem(recording.name, f"{recording.subtitles} has no cue with words")
        corpus.add(Corpus([_utterance(recording, cue) for cue in subtitles.cues]))
        corpus.problems += subtitles.problems
        notes += subtitles.notes
        overlapping += _count_overlaps(subtitles.cues)

    if overlapping:
        notes.append(f"{overlapping:,} cue(s) overlap the next, so their audio has others' words.")
    notes.append("Times are taken as written; 'halfstep align' corrects them against the audio.")
    reading = Reading(source=str(source), layout=LAYOUT, notes=tuple(dict.fromkeys(notes)))
    return corpus.read_as(reading)


def read_recording(path: Path, options: ReadOptions) -> Corpus:
    """Read one audio or video file, by the subtitles beside it."""
    subtitles = files.SubtitleFinder(path.parent.iterdir()).find(path)
    if subtitles:
        return read([Recording(path.stem, path, subtitles)], path, options)
    has_text = path.with_suffix(".txt").exists()
    state = "whose transcript has no times" if has_text else "without a transcript"
    raise UsageError(
        f"{path} is one audio file, {state}. 'halfstep align AUDIO --out list.tsv' makes a list of "
        "segments from it. For a corpus of short clips, give their folder or a list."
    )


def read_subtitles(path: Path, options: ReadOptions) -> Corpus:
    """Read one file of subtitles, with the recording beside it."""
    finder = files.SubtitleFinder([path])
    recordings = [
        Recording(other.stem, other, path)
        for other in sorted(path.parent.iterdir())
        if other.suffix.lower() in EXTENSIONS and finder.candidates(other)
    ]
    if not recordings:
        raise UsageError(f"{path} has no recording of the same name beside it. Put that there.")
    return read(recordings, path, options)


def _one_for_each_subtitles(recordings: Sequence[Recording]) -> list[Recording]:
    """Of ``talk.mp4`` and the ``talk.wav`` that was made from it, keep the plainer format."""
    chosen: dict[Path, Recording] = {}
    for recording in recordings:
        other = chosen.get(recording.subtitles, recording)
        chosen[recording.subtitles] = min(other, recording, key=_format_rank)
    return list(chosen.values())


def _format_rank(recording: Recording) -> int:
    return EXTENSIONS.index(recording.path.suffix.lower())


def _utterance(recording: Recording, cue: Cue) -> Utterance:
    speaker = cue.speaker or recording.speaker
    if cue.speaker and _ANONYMOUS.fullmatch(cue.speaker):
        speaker = f"{recording.name}-{cue.speaker}"
    audio = Source(recording.path, cue.start, cue.end, cue.channel)
    return Utterance(f"{recording.name}-line{cue.line}", audio, cue.text, speaker)


def _count_overlaps(cues: Sequence[Cue]) -> int:
    return sum(
        1
        for earlier, later in itertools.pairwise(cues)
        if earlier.channel == later.channel and earlier.end - later.start > _NOTABLE_OVERLAP_SECONDS
    )
