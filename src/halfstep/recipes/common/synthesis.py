"""What the built-in synthesizers share, whether they predict mels or samples."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from halfstep.data.audio import Floats
from halfstep.data.features.mel_settings import MelSettings
from halfstep.data.text.symbols import is_spoken
from halfstep.engine.options import RunOptions
from halfstep.recipes.capabilities import Synthesizer, Vocoder
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import warn

MAX_TEXT_CHARACTERS = 1_000_000
"""The longest text that is spoken."""

MAX_RECORDING_SECONDS = 3600
"""The longest recording that is vocoded or embedded, or that a voice is taken from."""

_PAUSE_SECONDS = 0.25
_MAX_SYMBOLS_SHOWN = 40


def paragraphs(text: str) -> list[str]:
    """Give each run of lines between blank lines as one line. Too long a text is refused."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise UsageError(f"The text is over the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    runs = itertools.groupby(text.splitlines(), lambda line: not line.strip())
    return ["".join(f" {line}" for line in lines) for is_blank, lines in runs if not is_blank]


def warn_about_missing(symbols: Sequence[str]) -> None:
    """Name the symbols of a text that a model lacks, unless they are silent anyway."""
    unspoken = [symbol for symbol in symbols if is_spoken(symbol)]
    if unspoken:
        shown = " ".join(unspoken[:_MAX_SYMBOLS_SHOWN])
        warn(f"The model has no symbol for {shown}, so those are not spoken.")


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """Who speaks, and how. Where a field is ``None``, the model's own default holds."""

    speaker: str | None = None
    speed: float | None = None
    noise_scale: float | None = None
    duration_noise: float | None = None


class TextReader(Synthesizer):
    """A synthesizer of one language, whose speech ``evaluate`` has a recogniser transcribe."""

    @property
    @abstractmethod
    def language(self) -> str:
        """The code of the language that it reads."""


class AdjustableSynthesizer(TextReader):
    """A synthesizer that takes ``--speaker``, ``--speed`` and the two scales of noise."""

    @abstractmethod
    def adjust(self, delivery: Delivery) -> None:
        """Speak in this way from now on."""


class MelSynthesizer(TextReader):
    """A synthesizer that takes ``--vocoder``, ``--voice`` and ``export --mels-of``."""

    vocoder: Vocoder | None = None
    """Without one, Griffin-Lim makes the audio."""

    @property
    @abstractmethod
    def mel_settings(self) -> MelSettings:
        """The settings of the mels that it predicts."""

    @abstractmethod
    def use_voice(self, recordings: Sequence[Path]) -> None:
        """Speak in the voice of these recordings. A model of one voice takes none."""

    @abstractmethod
    def predict_mels(self, text: str, seed: int) -> list[Floats]:
        """Give the ``(frames, bands)`` mels of each sentence of a text."""

    @abstractmethod
    def export_mels(self, options: RunOptions, folder: Path) -> None:
        """Write the teacher-forced mels of ``options.data``, for a vocoder to train on."""

    def speak(self, text: str, seed: int) -> tuple[Floats, int]:
        """Give the speech of a text, with a pause between its sentences, and its sample rate."""
        sample_rate = self.mel_settings.sample_rate
        pause = np.zeros(int(_PAUSE_SECONDS * sample_rate), np.float32)
        first, *others = self._to_audio(self.predict_mels(text, seed), seed)
        parts = [first]
        for sentence in others:
            parts += [pause, sentence]
        return np.concatenate(parts), sample_rate

    def _to_audio(self, sentences: list[Floats], seed: int) -> list[Floats]:
        """Turn each sentence's mels into its samples."""
        if self.vocoder is None:
            return [self.mel_settings.griffin_lim(mels, seed) for mels in sentences]
        # All sentences go at once, since a longer input makes a wider batch of folds.
        samples = self.vocoder.vocode(np.concatenate(sentences), seed)
        ends = np.cumsum([len(mels) * self.mel_settings.hop for mels in sentences])
        return np.split(samples, ends[:-1])
