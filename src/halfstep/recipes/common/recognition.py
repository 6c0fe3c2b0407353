"""Scoring a recogniser, and transcribing with it, whatever its model."""

import dataclasses
import heapq
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from halfstep.data import audio
from halfstep.data.audio import Floats, pauses
from halfstep.data.batching.plan import MicroBatcher
from halfstep.data.corpus.utterance import Utterance
from halfstep.data.text.units import normalise
from halfstep.decoding import scoring
from halfstep.decoding.words import Guess, Word, text_of
from halfstep.engine.options import RunOptions
from halfstep.recipes.capabilities import Recogniser
from halfstep.runtime import distributed
from halfstep.runtime.system import files

MAX_STREAMED_SECONDS = 24 * 3600
MAX_WHOLE_SECONDS = 4 * 3600
"""For a user's recogniser, which gets the whole recording at once."""

_SCORING_SECONDS = 60.0
_WORST_KEPT = 20
_SILENCE = 1e-4
_BLANK_AFTER_STEPS = (50, 10_000)


@dataclasses.dataclass(frozen=True)
class Heard:
    text: str
    loss: float
    """Of the clip's own labels. It is infinite if the model cannot give them."""
    labels: int
    others: tuple[str, ...] = ()
    """The rest of the n-best list."""


@dataclasses.dataclass(frozen=True)
class Result:
    """What became of one utterance. The texts are as they are scored."""

    id: str
    speaker: str | None
    seconds: float
    reference: str
    heard: Heard

    @property
    def errors(self) -> int:
        return scoring.word_errors(self.reference, self.heard.text)


class TimedRecogniser(Recogniser):
    """A built-in recogniser: it times its words, streams long audio, and scores in batches."""

    sample_rate: int
    window_seconds: float
    """The most that ``words`` takes at once."""
    loss_weight: float = 10
    """That of the loss in the validation score, beside the WER in percent."""

    @abstractmethod
    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> Any:
        """Give ``Recordings`` for scoring, which keep what the model could not be trained on."""

    @abstractmethod
    def recognise(self, clips: Sequence[Any]) -> list[Heard]:
        """Transcribe a batch of clips, and give the loss of each one's own labels."""

    @abstractmethod
    def words(self, samples: Floats, timed: bool) -> list[Word]:
        """Transcribe one window at ``sample_rate``. Without ``timed``, times may be left out."""

    def transcribe(self, samples: Floats, sample_rate: int) -> str:
        """Give the text of a recording of any length."""
        samples = audio.resample(samples, sample_rate, self.sample_rate)
        return text_of(transcribe(self, [samples], timed=False))


def as_scored(text: str) -> str:
    return normalise(text, "lower")


def batches(clips: Any) -> list[Any]:
    return list(
        MicroBatcher(_SCORING_SECONDS)(np.arange(len(clips)), np.maximum(clips.seconds, 1.0))
    )


def listen(recogniser: TimedRecogniser, clips: Any) -> list[Result]:
    """In the clips' order. The processes share the batches, which do not depend on them."""
    everyone, mine = distributed.current(), {}
    for indices in batches(clips)[everyone.rank :: everyone.size]:
        found = recogniser.recognise([clips[index] for index in indices])
        for row, heard in zip((clips.rows[index] for index in indices), found, strict=True):
            who, heard = (
                clips.utterances[row],
                dataclasses.replace(heard, text=as_scored(heard.text)),
            )
            reference = as_scored(clips.texts[row])
            mine[row] = Result(who.id, who.speaker, clips.seconds_of(row), reference, heard)
    every = {row: result for shard in everyone.gather(mine) for row, result in shard.items()}
    return [every[row] for row in clips.rows]


def scores_of(results: Sequence[Result]) -> dict[str, float]:
    """Error rates and loss."""
    counts = scoring.count_errors((result.reference, result.heard.text) for result in results)
    aligned = sorted((r.heard.loss, r.heard.labels) for r in results if r.heard.loss != math.inf)
    loss = sum(nll for nll, _ in aligned) / max(sum(count for _, count in aligned), 1)
    return scoring.error_rates(counts) | {"loss": loss}


def validation(recogniser: TimedRecogniser, clips: Any) -> dict[str, Any]:
    """A recogniser's part of a ``Recipe``."""
    loss_weight = recogniser.loss_weight
    latest: list[Result] = []

    def evaluate(_: nn.Module) -> dict[str, float]:
        # A small development set's WER moves in jumps, and stays at 100 early on; its loss helps.
        latest[:] = listen(recogniser, clips)
        scores = scores_of(latest)
        return scores | {"score": scores["wer"] + loss_weight * scores["loss"]}

    def illustrate(_: nn.Module) -> dict[str, bytes]:
        wrong = sorted((r for r in latest if r.errors), key=lambda result: -result.errors)
        listed = [
            {"id": r.id, "reference": r.reference, "hypothesis": r.heard.text}
            | {"alignment": scoring.alignment(r.reference, r.heard.text)}
            for r in wrong[:_WORST_KEPT]
        ]
        return {"transcripts.json": files.json_bytes(listed)}

    scored = {"evaluate": evaluate, "illustrate": illustrate} if len(clips) else {}
    return scored | {"objective": "score"}


def blank_alarm(scores: Mapping[str, float], step: int, total: int) -> str | None:
    """For CTC, whose loss falls for a while even if the model never emits anything."""
    is_late = step >= np.clip(0.4 * total, *_BLANK_AFTER_STEPS)
    if not is_late or scores["deletions"] < 0.98 * scores["words"]:
        return None
    return (
        "Long after warm-up, the model still emits only blanks. Likely causes: a learning rate "
        "that is too high or too low (try --lr a third as high first), transcripts that do not "
        "match their audio (see 'halfstep check'), silent audio, or too few steps for a new head."
    )


def _windows(
    recogniser: TimedRecogniser, blocks: Iterable[Floats]
) -> Iterator[tuple[float, Floats]]:
    """Audio of any length is held a window at a time."""
    for start, samples in pauses.windows(blocks, recogniser.sample_rate, recogniser.window_seconds):
        if np.abs(samples).max(initial=0) > _SILENCE:  # Whisper invents words for silence
            yield start, samples


def _placed(words: Iterable[Word], start: float, seconds: float) -> tuple[Word, ...]:
    return tuple(
        Word(w.text, *(start + min(at, seconds) for at in (w.start, w.end))) for w in words
    )


def transcribe(
    recogniser: TimedRecogniser, blocks: Iterable[Floats], timed: bool
) -> Iterator[Word]:
    for start, samples in _windows(recogniser, blocks):
        seconds = len(samples) / recogniser.sample_rate
        yield from _placed(recogniser.words(samples, timed), start, seconds)


def n_best(recogniser: Any, blocks: Iterable[Floats], count: int) -> list[Guess]:
    """The best ways to join the n-best lists of a recording's windows."""
    best = [Guess((), 0.0)]
    for start, samples in _windows(recogniser, blocks):
        seconds = len(samples) / recogniser.sample_rate
        pairs = itertools.product(best, recogniser.guesses(samples)[:count])
        best = [
            Guess(past.words + _placed(new.words, start, seconds), past.score + new.score)
            for past, new in heapq.nlargest(count, pairs, lambda two: two[0].score + two[1].score)
        ]
    return best


@torch.no_grad()
def transcribe_file(
    recogniser: Recogniser, path: Path, timed: bool = False, nbest: int | None = None
) -> list[Guess]:
    """Give an audio file's best transcript, or its ``nbest`` best. This raises ``BadAudio``."""
    if not isinstance(recogniser, TimedRecogniser):
        text = recogniser.transcribe(*audio.read(path, MAX_WHOLE_SECONDS))
        return [Guess((Word(text),), 0.0)]
    blocks = audio.stream(path, recogniser.sample_rate, MAX_STREAMED_SECONDS)
    if nbest:
        return n_best(recogniser, blocks, nbest)
    return [Guess(tuple(transcribe(recogniser, blocks, timed)), 0.0)]
