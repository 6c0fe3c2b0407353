"""Going through all recordings. One that fails is named, and the others are unharmed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from halfstep.data.audio.reading import declared_seconds
from halfstep.data.audio.source import BadAudio
from halfstep.data.text.textfile import TranscriptFiles
from halfstep.decoding.alignment.outcome import NoMatch, Outcome
from halfstep.recipes.aligning import cutting, recordings
from halfstep.recipes.aligning.listener import Listener
from halfstep.recipes.aligning.outputs import Outputs
from halfstep.recipes.aligning.progress import Progress
from halfstep.recipes.aligning.recordings import Recording, Track
from halfstep.report.analysis.phrases import counted, duration
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_PARTS_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags that decide what is read and what is kept."""

    max_seconds: float
    min_confidence: float | None
    encoding: str | None
    tier: str | None
    """The tier of a TextGrid that has the text."""
    verbatim: bool = False
    """Whether a transcript keeps its times, names and footnote marks."""


def run(
    found: Sequence[Recording], listener: Listener, settings: Settings, outputs: Outputs
) -> None:
    """Cut the recordings and write the outputs. If none gives a segment, nothing is written."""
    text_paths = [recording.text_path for recording in found if recording.text_path]
    folder = text_paths[0].parent if text_paths else Path()
    texts = TranscriptFiles(text_paths, folder, settings.encoding)
    failures = []
    with Progress() as progress:
        listener = replace(listener, on_progress=progress.reach)
        for number, recording in enumerate(found, 1):
            count = f"{number}/{len(found)} " if len(found) > 1 else ""
            try:
                progress.begin(f"{count}{recording.path}", declared_seconds(recording.path))
                tracks = recordings.tracks(
                    recording, texts, settings.tier, verbatim=settings.verbatim
                )
            except (BadAudio, UsageError) as cause:
                failures.append(_failure(str(recording.path), cause))
                continue
            for track in tracks:
                name = str(recording.path)
                if len(tracks) > 1 and track.source.channel is not None:
                    name += f", channel {track.source.channel + 1}"
                try:
                    outcome = cutting.cut(
                        track, listener, settings.max_seconds, settings.min_confidence
                    )
                except (BadAudio, NoMatch) as cause:
                    failures.append(_failure(name, cause))
                    continue
                outputs.add(recording, track, outcome)
                say(f"{count}{name}: {_summary(recording, track, outcome)}")

    if not outputs.rows:
        for failure in failures[:-1]:
            say(failure)
        raise UsageError(failures[-1])
    parts = list(outputs.left_out)
    outputs.left_out[:0] = failures
    outputs.write()
    _say_left_out(parts, failures, outputs.log_path)


def _failure(name: str, cause: Exception) -> str:
    return f"Cannot align {name}: {str(cause).rstrip('.')}."


def _summary(recording: Recording, track: Track, outcome: Outcome) -> str:
    seconds = sum(segment.end - segment.start for segment in outcome.segments)
    summary = f"{counted(len(outcome.segments), 'segment')}, {duration(seconds)}"
    if recording.text_path is None:
        return f"{summary}, model-labelled, since there is no text beside it."
    kept = sum(len(segment.words) for segment in outcome.segments)
    return (
        f"{summary}, with {kept:,} of the {len(track.words):,} words of {recording.text_path.name}."
    )


def _say_left_out(parts: Sequence[str], failures: Sequence[str], log: Path) -> None:
    for part in parts[:_PARTS_SHOWN]:
        say(f"Left out {part}")
    for failure in failures:
        say(failure)
    counts = [counted(len(failures), "recording")] if failures else []
    if parts:
        counts.append(counted(len(parts), "part"))
    if counts:
        say(f"{log} lists what was left out: {' and '.join(counts)}.")
