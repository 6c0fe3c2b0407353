"""What every built-in recogniser has, and transcribing audio of any length with one."""

import heapq
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from halfstep.data import audio
from halfstep.data.audio import Floats, pauses
from halfstep.data.batching.loader import Examples
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.records import Utterance
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.words import NBestEntry, Word, text_of
from halfstep.engine.options import RunOptions
from halfstep.precision import inference
from halfstep.recipes.capabilities import Recogniser
from halfstep.runtime import trees
from halfstep.runtime.system.console import warn

MAX_STREAMED_SECONDS = 24 * 3600
MAX_WHOLE_SECONDS = 4 * 3600
"""For a user's recogniser, which gets the whole recording at once."""

_SILENT_PEAK = 1e-4
_MAX_TOKENS_A_SECOND = 40
"""Enough for scripts that take three tokens a letter. Beyond it the decoder is in a loop."""

BatchT = TypeVar("BatchT")
AnyClip: TypeAlias = Any
"""One utterance as a model takes it. Each recipe has its own ``Clip`` class, with ``labels``."""


class ClipSet(Recordings, ABC):
    """A recogniser's data set: the recordings that are in use, as clips."""

    @abstractmethod
    def example(self, index: int, choice: Any) -> AnyClip:
        """Make the clip of ``rows[index]``, as an epoch's plan chose it, or else at random."""

    def __getitem__(self, index: int) -> AnyClip:
        return self.example(index, None)

    @property
    def texts_in_use(self) -> list[str]:
        """The transcript of each clip."""
        return list(self.in_use(self.texts))

    def as_examples(self, collate: Callable[[Any], Any]) -> Examples:
        """Give the clips as the ``data`` of a ``Recipe``."""
        return Examples(self, self.seconds, collate, self.identity)


@dataclass(frozen=True)
class Transcript:
    """What a recogniser makes of one clip."""

    text: str
    loss: float = math.inf
    """The loss of the clip's reference labels. It is infinite if the model cannot give them."""
    label_count: int = 0
    """How many labels that loss is summed over."""
    alternatives: tuple[str, ...] = ()
    """The rest of the n-best list."""
    is_translation: bool = False
    """Whether it is in English whatever is spoken, as its reference then is too."""


class TimedRecogniser(Recogniser):
    """A built-in recogniser: it times its words, streams long audio, and scores in batches."""

    sample_rate: int
    window_seconds: float
    """The most audio that ``words`` takes at once."""
    max_clip_seconds: float = math.inf
    """``recognise`` splits a longer clip at its pauses, and gives it no loss."""
    normaliser: Normaliser
    """That of the texts which it is trained and scored on."""
    loss_weight: float = 10
    """The weight of the loss in the validation score, where it is added to the error rate in %."""

    @abstractmethod
    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> ClipSet:
        """Make clips for scoring, including those that the model could not be trained on."""

    @abstractmethod
    def recognise(self, clips: Sequence[AnyClip]) -> list[Transcript]:
        """Transcribe a batch of clips, and give the loss of each one's own labels."""

    @abstractmethod
    def words(self, samples: Floats, timed: bool) -> list[Word]:
        """Transcribe one window at ``sample_rate``. Without ``timed``, times may be left out."""

    @abstractmethod
    def likelihood_fit(self, clip: AnyClip, decoys: Sequence[Sequence[int]]) -> float:
        """Tell how much likelier a window makes its own labels than chance does, up to 1.

        ``decoys`` are other clips' labels, about as many. ``decoding/mismatches`` has the scale.
        """

    def to_device(self, batch: BatchT) -> BatchT:
        """Move a batch to the model's device."""
        device = next(self.model.parameters()).device
        moved: BatchT = trees.map_tensors(lambda tensor: tensor.to(device), batch)
        return moved

    def n_best(self, samples: Floats) -> list[NBestEntry]:
        """Give the hypotheses for one window, best first. Without a search there is only one."""
        return [NBestEntry(tuple(self.words(samples, timed=True)), score=0.0)]

    def transcribe(self, samples: Floats, sample_rate: int) -> str:
        """Give the text of a recording of any length."""
        samples = audio.resample(samples, sample_rate, self.sample_rate)
        return text_of(self.stream_words([samples], timed=False))

    def recognise_long(self, samples: Floats) -> Transcript:
        """Transcribe a clip that is too long for one pass, and therefore has no loss."""
        return Transcript(text_of(self.stream_words([samples], timed=False)))

    def stream_words(self, blocks: Iterable[Floats], timed: bool) -> Iterator[Word]:
        """Transcribe a recording, given as consecutive blocks of samples at ``sample_rate``."""
        for start, samples in self._windows(blocks):
            seconds = len(samples) / self.sample_rate
            yield from in_recording_time(self.words(samples, timed), start, seconds)

    def transcriber_for(self, blocks: Iterable[Floats]) -> Callable[[Floats], list[Word]]:
        """Give a function from a window of this recording to its timed words.

        What holds for the whole recording, such as its language, is decided here.
        """
        return partial(self.words, timed=True)

    def stream_n_best(self, blocks: Iterable[Floats], count: int) -> list[NBestEntry]:
        """Give a recording's ``count`` best hypotheses, joined from those of its windows."""
        best = [NBestEntry((), score=0.0)]
        for start, samples in self._windows(blocks):
            seconds = len(samples) / self.sample_rate
            pairs = itertools.product(best, self.n_best(samples)[:count])
            best = []
            for earlier, new in heapq.nlargest(count, pairs, key=_total_score):
                words = earlier.words + in_recording_time(new.words, start, seconds)
                best.append(NBestEntry(words, earlier.score + new.score))
        return best

    def _windows(self, blocks: Iterable[Floats]) -> Iterator[tuple[float, Floats]]:
        """Split audio at its pauses, and give each window's start in seconds and its samples."""
        for start, samples in pauses.windows(blocks, self.sample_rate, self.window_seconds):
            # An attention decoder invents words for silence.
            if np.abs(samples).max(initial=0) > _SILENT_PEAK:
                yield start, samples


@torch.no_grad()
@inference.casting_weights_once()
def transcribe_file(
    recogniser: Recogniser, path: Path, timed: bool = False, nbest: int | None = None
) -> list[NBestEntry]:
    """Give an audio file's best transcript, or its ``nbest`` best. This raises ``BadAudio``."""
    if not isinstance(recogniser, TimedRecogniser):
        samples, sample_rate = audio.read(path, MAX_WHOLE_SECONDS)
        text = recogniser.transcribe(samples, sample_rate)
        return [NBestEntry((Word(text),), score=0.0)]
    blocks = audio.stream(path, recogniser.sample_rate, MAX_STREAMED_SECONDS)
    if nbest:
        return recogniser.stream_n_best(blocks, nbest)
    return [NBestEntry(tuple(recogniser.stream_words(blocks, timed)), score=0.0)]


def token_limit(sample_count: int, sample_rate: int) -> int:
    """Give the number of tokens at which a decoder is cut off, for that much audio."""
    return int(_MAX_TOKENS_A_SECOND * (sample_count / sample_rate + 1))


def warn_of_unwritable(missing: Collection[str]) -> None:
    """Name the references' characters that the model has no class for, if there are any."""
    if missing:
        warn(f"The model cannot spell {' '.join(sorted(missing))}; those count as errors.")


def _total_score(pair: tuple[NBestEntry, NBestEntry]) -> float:
    return pair[0].score + pair[1].score


def in_recording_time(words: Iterable[Word], start: float, seconds: float) -> tuple[Word, ...]:
    """Shift the times of a window's words by its ``start``, and keep them within the window."""
    return tuple(
        replace(word, start=start + min(word.start, seconds), end=start + min(word.end, seconds))
        for word in words
    )
