"""Scoring what Whisper has kept: general speech, punctuation, long recordings, times, silence."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfstep.data.audio import Floats
from halfstep.data.text import scripts
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding import scoring
from halfstep.recipes.common.forgetting.check import ForgettingScorer, error_rate
from halfstep.recipes.common.forgetting.punctuation import punctuated_share
from halfstep.recipes.common.forgetting.speech import Span, Speech
from halfstep.recipes.common.recognition import ClipSet
from halfstep.recipes.common.tasks import TRANSLATION_LANGUAGE
from halfstep.recipes.whisper import long_form
from halfstep.recipes.whisper.long_form import Decoding
from halfstep.recipes.whisper.recogniser import WhisperRecogniser
from halfstep.report.analysis import forgetting

MAX_TIMESTAMP_ERROR = 5.0
"""In seconds. It is also the score of a transcript that has no right word to time."""

_NON_SPEECH_CLIP_SECONDS = 15
_NON_SPEECH_TOKEN_LIMIT = 32
"""For each clip. A loop of invented words would only cost time."""
_MAINS_HZ = 50


class TimedText(NamedTuple):
    """A segment of a transcript, with its times in seconds."""

    start: float
    end: float
    text: str


class WhisperScorer(ForgettingScorer):
    """Decodes greedily, as the programs that run Whisper do at their first try."""

    recogniser: WhisperRecogniser
    has_long_form = True

    @property
    def could_write_english(self) -> bool:
        """Whether the model has English among its languages."""
        return self.recogniser.prompt.code_of("en") is not None

    @property
    def task(self) -> str:
        """The run's task."""
        return self.recogniser.prompt.task

    def trains_on_english(self, valid: ClipSet) -> bool:
        """Go by the run's language, or its several."""
        return "en" in (self.recogniser.prompt.language, *self.recogniser.languages)

    def transcribe(self, speech: Speech, spans: Sequence[Span]) -> list[str]:
        """Decode each clip in a window of its own, without timestamps."""
        windows = [speech.samples_of(span) for span in spans]
        decodings = [self._decoding(speech, span) for span in spans]
        written = long_form.generate(self.recogniser, windows, decodings)
        return [long_form.text_of(self.recogniser, tokens) for tokens in written]

    def style_scores(self, texts: Sequence[str]) -> dict[str, float]:
        """Give the share of the transcripts that have case and punctuation, in percent."""
        return punctuated_share(texts)

    def long_form_scores(self, speech: Speech) -> dict[str, float]:
        """Score the recording's words and times, and a minute without speech."""
        recogniser = self.recogniser
        decoding = self._decoding(speech, speech.spans[0])
        language = TRANSLATION_LANGUAGE if decoding.task == "translate" else decoding.language
        segments = [
            TimedText(segment.start, segment.end, long_form.text_of(recogniser, segment.tokens))
            for segment in long_form.read(recogniser, speech.samples, decoding)
        ]
        reference = " ".join(span.text for span in speech.spans)
        hypothesis = " ".join(segment.text for segment in segments)
        scores = {forgetting.LONG_WER: error_rate([(reference, hypothesis)], [language])}
        if long_form.has_timestamps(recogniser):
            scores[forgetting.TIMESTAMP_ERROR] = timestamp_error(segments, speech.spans, language)
        scores[forgetting.SILENCE_WORDS] = self._words_without_speech(decoding)
        return scores

    def _words_without_speech(self, decoding: Decoding) -> float:
        recogniser = self.recogniser
        seconds = min(_NON_SPEECH_CLIP_SECONDS, recogniser.window_seconds)
        windows = non_speech(seconds, recogniser.sample_rate)
        written = long_form.generate(
            recogniser,
            windows,
            [decoding] * len(windows),
            timestamps=long_form.has_timestamps(recogniser),
            token_limit=_NON_SPEECH_TOKEN_LIMIT,
        )
        texts = [long_form.text_of(recogniser, tokens) for tokens in written]
        return float(len(_words(" ".join(texts), decoding.language)))

    def _decoding(self, speech: Speech, span: Span) -> Decoding:
        """The user's clips are in the run's language, unless their list names another."""
        if speech.is_built_in:
            return Decoding("en", "transcribe")
        prompt = self.recogniser.prompt
        language = prompt.code_of(span.language) or prompt.language or self.recogniser.languages[0]
        return Decoding(language, self.task)


def timestamp_error(segments: Sequence[TimedText], spans: Sequence[Span], language: str) -> float:
    """Give the mean distance of the segments' edges from those of their words, in seconds.

    Only the clips' edges are known, so the words of a clip are taken to be equally long.
    """
    reference_words = []
    true_times: list[tuple[float, float]] = []
    for span in spans:
        words = _words(span.text, language)
        edges = np.linspace(span.voice_start, span.voice_end, len(words) + 1)
        reference_words += words
        true_times += itertools.pairwise(edges)
    written_words = []
    segment_of_word = []
    for number, segment in enumerate(segments):
        words = _words(segment.text, language)
        written_words += words
        segment_of_word += [number] * len(words)

    times_by_segment: dict[int, list[tuple[float, float]]] = {}
    remaining_times = iter(true_times)
    remaining_segments = iter(segment_of_word)
    for expected, written in scoring.alignment(" ".join(reference_words), " ".join(written_words)):
        times = next(remaining_times) if expected else None
        its_segment = next(remaining_segments) if written else None
        if times is not None and its_segment is not None:
            times_by_segment.setdefault(its_segment, []).append(times)

    errors = []
    for number, word_times in times_by_segment.items():
        errors.append(abs(segments[number].start - word_times[0][0]))
        errors.append(abs(segments[number].end - word_times[-1][1]))
    if not errors:
        return MAX_TIMESTAMP_ERROR
    return float(np.minimum(errors, MAX_TIMESTAMP_ERROR).mean())


def non_speech(seconds: float, sample_rate: int) -> list[Floats]:
    """Give clips of digital silence, faint hiss, loud rumble and mains hum."""
    rng = np.random.default_rng(0)
    length = round(seconds * sample_rate)
    hiss = rng.standard_normal(length)
    spectrum = np.fft.rfft(rng.standard_normal(length))
    rumble = np.fft.irfft(spectrum / np.sqrt(np.arange(len(spectrum)) + 1), length)
    phase = 2 * np.pi * _MAINS_HZ * np.arange(length) / sample_rate
    hum = np.sin(phase) + 0.5 * np.sin(3 * phase)
    clips = [
        np.zeros(length),
        0.002 * hiss,
        0.05 * rumble / rumble.std(),
        0.02 * hum + 0.001 * hiss,
    ]
    return [clip.astype(np.float32) for clip in clips]


def _words(text: str, language: str) -> list[str]:
    return scripts.tokens(Normaliser(language=language).for_scoring(text))
