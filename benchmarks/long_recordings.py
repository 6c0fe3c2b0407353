"""Long recordings joined from clips, with loose transcripts, and the truth about both."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from halfstep.data import audio

SAMPLE_RATE = 16_000
NOISE_DB = -25
"""Relative to the speech. The noise is pink, and runs through the pauses too."""


class Clip(NamedTuple):
    """An utterance, and its place in a joined recording."""

    path: Path
    text: str
    start: float = 0.0
    end: float = 0.0


def read_list(path: Path) -> list[Clip]:
    """Read a TSV file with the columns ``path`` and ``text``."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [Clip(path.parent / row["path"], row["text"]) for row in rows]


def join(clips: Sequence[Clip], out: Path, seed: int = 0) -> list[Clip]:
    """Write clips as one noisy recording with pauses of 0.1 to 1 s, and give their places."""
    rng = np.random.default_rng(seed)
    parts = []
    placed = []
    position = 0
    for clip in clips:
        samples, rate = audio.read(clip.path, max_seconds=300)
        samples = audio.resample(samples, rate, SAMPLE_RATE)
        pause = np.zeros(round(rng.uniform(0.1, 1.0) * SAMPLE_RATE), np.float32)
        parts += [pause, samples / samples.std()]
        start = position + len(pause)
        position = start + len(samples)
        placed.append(clip._replace(start=start / SAMPLE_RATE, end=position / SAMPLE_RATE))
    speech = np.concatenate(parts)
    mixed = speech + 10 ** (NOISE_DB / 20) * _pink_noise(rng, len(speech))
    soundfile.write(out, mixed / np.abs(mixed).max(), SAMPLE_RATE)
    return placed


def _pink_noise(rng: np.random.Generator, length: int) -> np.ndarray:
    """Make noise of unit power. It repeats each minute."""
    frequencies = np.fft.rfftfreq(60 * SAMPLE_RATE, 1 / SAMPLE_RATE)
    spectrum = np.fft.rfft(rng.standard_normal(60 * SAMPLE_RATE))
    noise = np.fft.irfft(spectrum / np.sqrt(np.maximum(frequencies, 50)))
    return np.resize(noise / noise.std(), length).astype(np.float32)


class Line(NamedTuple):
    """A line of a loose transcript."""

    text: str
    clip: int | None
    """The clip in which it is spoken, if any."""


def loosen(clips: Sequence[Clip], others: Sequence[Clip], seed: int) -> list[Line]:
    """Write a line for each clip, but leave out 10% and add as many, in passages of 1 to 3 lines.

    The extra lines are from ``others``. A heading that nobody reads stands before every 40th clip.
    """
    rng = np.random.default_rng(seed)
    chance = 0.1 / 2  # a passage has two lines on average
    spoken = {clip.text for clip in clips}
    unspoken = [clip.text for clip in others if clip.text not in spoken]
    lines = []
    first_written = 0
    for number, clip in enumerate(clips):
        if number % 40 == 0:
            lines.append(Line(f"Chapter {number // 40 + 1}", None))
        if rng.random() < chance:
            lines += [Line(str(text), None) for text in rng.choice(unspoken, rng.integers(1, 4))]
        if rng.random() < chance:
            first_written = number + rng.integers(1, 4)
        if number >= first_written:
            lines.append(Line(clip.text, number))
    return lines


def with_wrong_words(lines: Sequence[Line], seed: int) -> list[Line]:
    """Insert, replace or remove one word in a tenth of the lines."""
    rng = np.random.default_rng(seed)
    vocabulary = [word.strip(".,") for line in lines for word in line.text.split()]
    edited = list(lines)
    for index in rng.choice(len(lines), len(lines) // 10, replace=False):
        words = lines[index].text.split()
        place = rng.integers(len(words))
        other = str(rng.choice(vocabulary))
        edits = ([other, words[place]], [other], [])
        words[place : place + 1] = edits[rng.integers(len(edits))]
        edited[index] = lines[index]._replace(text=" ".join(words))
    return edited
