"""The page on which a user listens to the least confident segments of an aligned list."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.audio.writing import wav_bytes
from halfstep.report.html.rendering import Section, render

EXCERPTS = 30

_SAMPLE_RATE = 16_000
_MAX_SECONDS = 600
_MAX_LEFT_OUT = 500


class Excerpt(NamedTuple):
    """A segment of the list."""

    confidence: float
    source: Source
    text: str
    origin: str


class View(NamedTuple):
    """The list as a whole."""

    name: str
    segments: int
    seconds: float
    left_out: Sequence[str]


class _Card(NamedTuple):
    excerpt: Excerpt
    place: str
    data_url: str


def clock(seconds: float) -> str:
    """Write a time as a player shows it, such as 1:02:03.4."""
    all_minutes, tenths = divmod(round(10 * seconds), 600)
    hours, minutes = divmod(all_minutes, 60)
    return f"{hours}:{minutes:02d}:{tenths / 10:04.1f}"


def page(view: View, least_confident: Sequence[Excerpt]) -> bytes:
    """Return the page, which holds its excerpts' audio and so needs no other file."""
    cards = [card for card in map(_card, least_confident) if card]
    header = Section(view.name, "alignment/header.html", view)
    sections = [
        Section("Listen", "alignment/excerpts.html", cards),
        Section("Omitted", "alignment/left_out.html", view.left_out[:_MAX_LEFT_OUT]),
    ]
    return render(header, sections, reloads=False)


def _card(excerpt: Excerpt) -> _Card | None:
    source = excerpt.source
    try:
        clip = audio.load(source, _MAX_SECONDS)
    except audio.BadAudio:
        return None  # it was moved meanwhile, which must not cost the list
    sound = wav_bytes(audio.resample(clip.samples, clip.sample_rate, _SAMPLE_RATE), _SAMPLE_RATE)
    return _Card(
        excerpt,
        place=f"{source.path.name} at {clock(source.start)}",
        data_url=f"data:audio/wav;base64,{base64.b64encode(sound).decode()}",
    )
