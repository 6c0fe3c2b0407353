"""Hours of clips and full-size pretrained models that take no disk, no network and little time.

Their lengths and shapes are like real ones. Their values mean nothing.
"""

import functools
import math
import string
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors.numpy
from made_up_speech import WHISPER_SMALL, WHISPER_TOKENS

from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts.splits import CorpusReader
from halfstep.data.corpus.records import Corpus, Utterance
from halfstep.data.features.cache import FeatureCache, Features
from halfstep.recipes.common import corpora
from halfstep.recipes.pretrained import loss_check, untrained
from halfstep.recipes.whisper.keeping import synthetic, teacher
from halfstep.recipes.whisper.keeping.styling import Lacks

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for its checkpoints.py

SHORTEST_SECONDS = 1
LONGEST_SECONDS = 20
CHARACTERS_PER_SECOND = 15.0

_SPEAKING_RATE_DEVIATION = 0.12
_SPEAKERS = 256
_REPLAYED_SENTENCES = 300
_VALIDATION_CLIPS = 8
_VOCABULARY_WORDS = 300


@contextmanager
def corpus(hours: float, characters_per_second: float = CHARACTERS_PER_SECOND) -> Iterator[None]:
    """Make every path a corpus of clips whose lengths are spread evenly from 1 to 20 s."""
    mean_seconds = (SHORTEST_SECONDS + LONGEST_SECONDS) / 2
    count = round(hours * 3600 / mean_seconds) + _VALIDATION_CLIPS
    utterances = _draw_utterances(count, characters_per_second)
    splits = Corpus(utterances[_VALIDATION_CLIPS:]), Corpus(utterances[:_VALIDATION_CLIPS])

    with (
        mock.patch.object(CorpusReader, "training", lambda *_: splits),
        mock.patch.object(FeatureCache, "features", _NoiseFeatures.of),
        mock.patch.object(corpora, "MANY_UTTERANCES", math.inf),  # no index, which needs files
    ):
        yield


def _draw_utterances(count: int, characters_per_second: float) -> list[Utterance]:
    rng = np.random.default_rng(0)
    letters = list(string.ascii_lowercase)
    words = ["".join(rng.choice(letters, size)) for size in rng.integers(1, 9, _VOCABULARY_WORDS)]
    mean_word_characters = np.mean([len(word) + 1 for word in words])

    utterances = []
    for number, seconds in enumerate(rng.uniform(SHORTEST_SECONDS, LONGEST_SECONDS, count)):
        rate = characters_per_second * rng.normal(1, _SPEAKING_RATE_DEVIATION)
        word_count = math.ceil(seconds * rate / mean_word_characters)
        text = " ".join(words[index] for index in rng.integers(len(words), size=word_count))
        audio = Source(Path(f"{number}.wav"), end=float(seconds))
        utterances.append(Utterance(str(number), audio, text, f"speaker {number % _SPEAKERS}"))
    return utterances


class _NoiseFeatures(Features):
    """Each clip is the start of the same noise."""

    @staticmethod
    def of(
        _cache: FeatureCache,
        sources: Sequence[Source],
        settings: Any,
        speeds: Sequence[float] = (1.0,),
        lengths_only: bool = False,
    ) -> Features:
        """Stand in for ``FeatureCache.features``."""
        seconds = np.array([source.end for source in sources])[:, None] / np.array(speeds)
        frames = (seconds * settings.frames_per_second).astype(np.int64)
        return _NoiseFeatures(sources, settings, speeds, frames, frames, frames)

    @functools.cached_property
    def _noise(self) -> np.ndarray:
        shape = (self.frames.max(initial=0), self.settings.bands)
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def get(self, file: int, speed: int = 0, frames: slice = slice(None)) -> np.ndarray:
        """As ``Features``'s."""
        return self._noise[: self.frames[file, speed]][frames].copy()


@contextmanager
def pretrained(recipe_name: str, folder: Path) -> Iterator[Path]:
    """Give a folder that loads as wav2vec2-base, whisper-small or Parakeet 0.6B, without values.

    A fake GPU must be installed, since its weights are made on it.
    """
    import torch
    import transformers
    from checkpoints import LETTERS, save_ctc, save_whisper
    from ctc_checkpoints import full_size_parakeet, save_parakeet

    if recipe_name == "wav2vec2":
        save_ctc(folder)
        transformers.Wav2Vec2Config(vocab_size=len(LETTERS)).save_pretrained(folder)
    elif recipe_name == "pretrained":
        save_parakeet(folder)
        for part in full_size_parakeet():
            part.save_pretrained(folder)
    else:
        save_whisper(folder)
        config = transformers.WhisperConfig.from_pretrained(folder)
        config.update(WHISPER_SMALL | {"vocab_size": WHISPER_TOKENS})
        config.save_pretrained(folder)

    def from_pretrained(model_class: Any, name: str, *, config: Any, **_options: object) -> Any:
        with torch.device("cuda"):
            model = model_class(config)
        if model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
        return model, {"missing_keys": [], "mismatched_keys": []}

    model_class = transformers.PreTrainedModel
    with (
        mock.patch.object(model_class, "from_pretrained", classmethod(from_pretrained)),
        # These would read the weights' values, or download voices.
        mock.patch.object(teacher, "weights_file", lambda _model: b""),
        mock.patch.object(Lacks, "of", lambda _texts: Lacks(case=False, punctuation=False)),
        mock.patch.object(loss_check, "check", lambda *_: None),
        mock.patch.object(loss_check, "padding_changes_loss", lambda *_: False),
        mock.patch.object(untrained, "is_untrained", lambda _model: False),
        mock.patch.object(synthetic, "speech_file", _silent_sentences),
    ):
        yield folder


def _silent_sentences(_seconds: float, sample_rate: int) -> bytes:
    """Stand in for the speech that Whisper replays, with sentences of 2 to 6 s."""
    lengths = np.linspace(2 * sample_rate, 6 * sample_rate, _REPLAYED_SENTENCES).astype(int)
    return safetensors.numpy.save({str(size): np.zeros(size, np.int16) for size in lengths})
