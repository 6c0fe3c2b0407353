"""The speech that forgetting is measured on: the user's own, or sentences in synthetic voices."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import resources

import numpy as np

from halfstep.data import audio
from halfstep.data.audio import BadAudio, piper
from halfstep.data.corpus.records import Problem, Utterance
from halfstep.data.text.normaliser import Normaliser
from halfstep.recipes.common.forgetting.speech import LooseClip, Speech
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files

MAX_CLIP_SECONDS = 30

_VOICES = (piper.KRISTIN, piper.NORMAN)
"""Not those that Whisper's training replays, which would flatter the score."""
_SENTENCES = "sentences.tsv"
"""Each line has a sentence that was written for halfstep, and its phonemes by espeak-ng's voice
``en``, which these voices were trained with.
"""
_SENTENCES_IN_A_CLIP = 2
_PAUSE_BETWEEN_SENTENCES = 0.3
_PEAK = 0.5


def built_in(sample_rate: int) -> Speech:
    """Give the English sentences. The first call on a machine downloads the voices to speak them.

    It raises whatever the hub or a missing package does.
    """
    listing = resources.files(__package__).joinpath(_SENTENCES).read_text("utf-8")
    digest = hashlib.sha256(repr((listing, _VOICES, sample_rate)).encode()).hexdigest()
    stem = files.cache_dir() / "general-speech" / digest[:16]
    with suppress(UsageError):  # a damaged copy is made again
        cached = Speech.read(stem)
        if cached:
            return cached

    speech = Speech.join(_spoken(listing.splitlines(), sample_rate), sample_rate)
    speech = replace(speech, is_built_in=True)
    with suppress(OSError):
        speech.write(stem)
    return speech


def _spoken(lines: Sequence[str], sample_rate: int) -> Iterator[LooseClip]:
    """Speak a few sentences for each clip, with the voices taking turns."""
    voices = itertools.cycle([piper.PiperVoice(file) for file in _VOICES])
    for first in range(0, len(lines), _SENTENCES_IN_A_CLIP):
        voice = next(voices)
        pause = np.zeros(round(_PAUSE_BETWEEN_SENTENCES * voice.sample_rate), np.float32)
        texts = []
        parts = []
        for line in lines[first : first + _SENTENCES_IN_A_CLIP]:
            text, phonemes = line.split("\t")
            texts.append(text)
            parts += [voice.speak(phonemes), pause]
        samples = audio.resample(np.concatenate(parts[:-1]), voice.sample_rate, sample_rate)
        yield LooseClip(samples * (_PEAK / np.abs(samples).max()), " ".join(texts), "en")


def of_utterances(
    utterances: Sequence[Utterance], sample_rate: int, seconds: float
) -> tuple[Speech | None, list[Problem]]:
    """Join a seeded random choice of the utterances, up to this much audio.

    Those in the commonest language come first. Also give the problems that were met.
    """
    clips = []
    problems = []
    total_samples = 0
    for row in np.random.default_rng(0).permutation(len(utterances)):
        if total_samples >= seconds * sample_rate:
            break
        utterance = utterances[row]
        try:
            clips.append(_load(utterance, sample_rate))
        except BadAudio as error:
            problems.append(Problem(utterance.id, str(error)))
        else:
            total_samples += len(clips[-1].samples)
    if not clips:
        return None, problems
    counts = Counter(clip.language for clip in clips)
    clips.sort(key=lambda clip: (-counts[clip.language], clip.language or ""))
    return Speech.join(clips, sample_rate), problems


def _load(utterance: Utterance, sample_rate: int) -> LooseClip:
    if not Normaliser()(utterance.text):
        raise BadAudio("its transcript is empty")
    clip = audio.load(utterance.audio, MAX_CLIP_SECONDS)
    audio.require_sound(clip.samples)
    samples = audio.resample(clip.samples, clip.sample_rate, sample_rate)
    return LooseClip(samples, utterance.text, utterance.language)
