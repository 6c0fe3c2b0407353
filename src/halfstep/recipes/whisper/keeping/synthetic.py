"""General English to replay when the user gives none: our own sentences, in the hub's voices.

``sentences.tsv`` has each sentence with espeak-ng's phonemes, so no phonemizer is needed. None of
them is among those that a run measures its forgetting on.
"""

import hashlib
import math
from importlib import resources
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from halfstep.data.audio import Floats, piper, resample
from halfstep.data.features import waveform
from halfstep.recipes.whisper.keeping import store
from halfstep.runtime.errors import first_line
from halfstep.runtime.system.console import say, track, warn
from halfstep.runtime.system.extras import install_command

_VOICES = (piper.LJSPEECH, piper.JOHN)
_STRETCHES = {piper.LJSPEECH: (0.88, 1.25), piper.JOHN: (0.75, 1.1)}
"""Playing a voice slower or faster moves its pitch and formants, which makes other voices of it."""
_LENGTH_SCALES = (0.85, 1.15)
_NOISE_SCALE = 0.667
_DURATION_NOISE = 0.8
_SECONDS_PER_SENTENCE = 3.5
_MOST_PADDING_SECONDS = 0.4
_PEAK = 0.9


class Sentence(NamedTuple):
    """A text, and its samples in 16 bits."""

    text: str
    pcm: np.ndarray

    @property
    def samples(self) -> Floats:
        """``(samples,)`` in [-1, 1]."""
        return waveform.samples_of(self.pcm[:, None])


def speech_file(seconds: float, sample_rate: int) -> bytes | None:
    """Give about this much speech, or all that there is. Without the voices, warn and give none."""
    listed = resources.files(__package__).joinpath("sentences.tsv").read_text(encoding="utf-8")
    lines = listed.splitlines()[: math.ceil(seconds / _SECONDS_PER_SENTENCE)]
    key = hashlib.sha256(str([lines, _STRETCHES, sample_rate]).encode()).hexdigest()
    cached = store.read_cached(key)
    if cached:
        return cached
    try:
        voices = [piper.PiperVoice(name) for name in _VOICES]
    except Exception as error:  # the hub, its HTTP client and onnxruntime each have their own kinds
        remedy = "Give some with --replay"
        if isinstance(error, ImportError):
            remedy += f", or run: {install_command('onnxruntime')}"
        warn(
            f"Piper's voices are not available ({first_line(error)}), so no general speech is "
            f"replayed, and the model will forget more. {remedy}"
        )
        return None
    say(f"Synthesising {len(lines)} sentence(s) to replay. They are cached for later runs.")
    content = _spoken(lines, voices, sample_rate)
    store.write_cached(key, content)
    return content


def sentences_of(content: bytes) -> list[Sentence]:
    """Read what ``speech_file`` gave."""
    return [Sentence(*entry) for entry in sorted(safetensors.numpy.load(content).items())]


def _spoken(lines: list[str], voices: list[piper.PiperVoice], sample_rate: int) -> bytes:
    rng = np.random.default_rng(0)
    pcm_by_text = {}
    for number, line in enumerate(track(lines, len(lines), "Synthesising")):
        text, phonemes = line.split("\t")
        voice = voices[number % len(voices)]
        stretch = rng.uniform(*_STRETCHES[_VOICES[number % len(voices)]])
        length_scale = rng.uniform(*_LENGTH_SCALES) / stretch
        samples = voice.speak(phonemes, _NOISE_SCALE, length_scale, _DURATION_NOISE)
        samples = resample(samples, round(voice.sample_rate / stretch), sample_rate)
        samples = samples * (_PEAK * waveform.FULL_SCALE / np.abs(samples).max())
        padding = rng.integers(int(_MOST_PADDING_SECONDS * sample_rate), size=2)
        pcm_by_text[text] = np.pad(samples, padding).astype(np.int16)
    return safetensors.numpy.save(pcm_by_text)
