"""Clips with their texts, joined into one recording, and stored in a run's folder."""

import io
import itertools
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import soundfile

from halfstep.data.audio import Floats, activity
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system import files

FORMAT = 1

_PAUSE_SECONDS = (0.6, 0.3, 1.0, 0.5)
"""Before each clip, in turn."""
_FULL_SCALE = 2**15


class LooseClip(NamedTuple):
    """A clip that is not yet part of a recording."""

    samples: Floats
    text: str
    language: str | None


@dataclass(frozen=True, kw_only=True)
class Span:
    """Where a clip lies in a recording, in seconds, and what is said in it."""

    start: float
    end: float
    voice_start: float
    voice_end: float
    """Without the silence at the clip's edges, as ``voice_start`` is."""
    text: str
    language: str | None


@dataclass(frozen=True, kw_only=True)
class Speech:
    """A recording that was joined from clips, with pauses between them."""

    samples: Floats
    sample_rate: int
    spans: list[Span]
    is_built_in: bool = False
    """Whether these are halfstep's English sentences, and not the user's data."""

    @classmethod
    def join(cls, clips: Iterable[LooseClip], sample_rate: int) -> Self:
        """Join clips. The samples are rounded to 16 bits, as they will be when they are stored."""
        parts = []
        spans = []
        position = 0
        for clip, pause_seconds in zip(clips, itertools.cycle(_PAUSE_SECONDS)):
            pause = np.zeros(round(pause_seconds * sample_rate), np.float32)
            parts += [pause, clip.samples]
            position += len(pause)
            spans.append(_span_of(clip, position / sample_rate, sample_rate))
            position += len(clip.samples)
        levels = np.round(np.concatenate(parts) * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1)
        return cls(samples=levels / np.float32(_FULL_SCALE), sample_rate=sample_rate, spans=spans)

    @property
    def seconds(self) -> float:
        """The recording's length."""
        return len(self.samples) / self.sample_rate

    def samples_of(self, span: Span) -> Floats:
        """Give one clip's samples."""
        first = round(span.start * self.sample_rate)
        last = round(span.end * self.sample_rate)
        return self.samples[first:last]

    def opening(self, seconds: float) -> Self:
        """Give the first clips, as far as they start within this time and are in one language."""
        language = self.spans[0].language
        spans = list(
            itertools.takewhile(
                lambda span: span.start < seconds and span.language == language, self.spans
            )
        )
        samples = self.samples[: round(spans[-1].end * self.sample_rate)]
        return replace(self, samples=samples, spans=spans)

    def write(self, stem: Path) -> None:
        """Write ``STEM.flac``, and then ``STEM.json``, which marks it as whole."""
        flac = io.BytesIO()
        levels = (self.samples * _FULL_SCALE).astype(np.int16)
        soundfile.write(flac, levels, self.sample_rate, format="FLAC")
        files.write_atomically(stem.with_suffix(".flac"), flac.getvalue())
        clips = [asdict(span) for span in self.spans]
        document = {"format": FORMAT, "built_in": self.is_built_in, "clips": clips}
        files.write_atomically(stem.with_suffix(".json"), files.json_bytes(document))

    @classmethod
    def read(cls, stem: Path) -> Self | None:
        """Invert ``write``. Give ``None`` if nothing was written."""
        listing = stem.with_suffix(".json")
        if not listing.exists():
            return None
        document = files.read_json(listing)
        files.require_format(listing, document.get("format"), FORMAT)
        try:
            samples, sample_rate = soundfile.read(stem.with_suffix(".flac"), dtype="float32")
            spans = [Span(**clip) for clip in document["clips"]]
            is_built_in = document["built_in"]
        except (soundfile.SoundFileError, KeyError, TypeError) as error:
            raise UsageError(
                f"{listing} or its audio is damaged ({first_line(error)}). Restore it, or go on "
                "with --no-forgetting-check --accept-changes."
            ) from None
        return cls(samples=samples, sample_rate=sample_rate, spans=spans, is_built_in=is_built_in)


def _span_of(clip: LooseClip, start: float, sample_rate: int) -> Span:
    seconds = len(clip.samples) / sample_rate
    sounding = np.flatnonzero(activity.sound(clip.samples, sample_rate))
    voice_start = 0.0
    voice_end = seconds
    if len(sounding):
        voice_start = int(sounding[0]) / activity.FRAMES_PER_SECOND
        voice_end = min(int(sounding[-1] + 1) / activity.FRAMES_PER_SECOND, seconds)
    return Span(
        start=start,
        end=start + seconds,
        voice_start=start + voice_start,
        voice_end=start + voice_end,
        text=clip.text,
        language=clip.language,
    )
