"""Scoring a recogniser, and transcribing with it, whatever its model."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from torch import nn

from halfstep.data import pauses
from halfstep.data.audio import Floats
from halfstep.data.corpus import Utterance, say_problems
from halfstep.data.plan import Cut
from halfstep.data.units import normalise
from halfstep.decoding import scoring
from halfstep.decoding.words import Word
from halfstep.engine.options import Options
from halfstep.recipes import corpora
from halfstep.runtime import world

_SCORING_SECONDS = 60.0
_SILENCE = 1e-4
_BLANK_AFTER_STEPS = (50, 10_000)


@dataclasses.dataclass(frozen=True)
class Heard:
    text: str
    loss: float
    """Of the clip's own labels. It is infinite if the model cannot give them."""
    labels: int


class Recogniser(Protocol):
    model: nn.Module
    sample_rate: int
    window_seconds: float
    """The most that ``words`` takes at once."""

    def clips(self, utterances: Sequence[Utterance], options: Options) -> Any:
        """``Recordings`` for scoring, which keep what the model could not be trained on."""

    def recognise(self, clips: Sequence[Any]) -> list[Heard]: ...

    def words(self, samples: Floats, timed: bool) -> list[Word]:
        """Without ``timed``, the times may be left out."""


def score(recogniser: Recogniser, clips: Any) -> dict[str, float]:
    """Error rates and loss. The processes share the batches, which do not depend on them."""
    everyone, seconds = world.current(), np.maximum(clips.seconds, 1.0)
    batches = Cut(_SCORING_SECONDS)(np.arange(len(clips)), seconds)
    counts, losses = Counter[str](), list[tuple[float, int]]()
    for indices in batches[everyone.rank :: everyone.size]:
        heard = recogniser.recognise([clips[index] for index in indices])
        texts = zip((clips.texts[clips.rows[i]] for i in indices), heard, strict=True)
        counts.update(
            scoring.count_errors(
                (normalise(text, "lower"), normalise(found.text, "lower")) for text, found in texts
            )
        )
        losses += [(found.loss, found.labels) for found in heard if found.loss != math.inf]
    shards = everyone.gather((counts, losses))
    aligned = sorted(pair for _, shard in shards for pair in shard)
    loss = sum(nll for nll, _ in aligned) / max(sum(count for _, count in aligned), 1)
    return scoring.error_rates(sum((counts for counts, _ in shards), Counter())) | {"loss": loss}


def validation(recogniser: Recogniser, clips: Any) -> dict[str, Any]:
    """A recogniser's part of a ``Recipe``."""

    def evaluate(_: nn.Module) -> dict[str, float]:
        # A small development set's WER moves in jumps, and stays at 100 early on; its loss helps.
        scores = score(recogniser, clips)
        return scores | {"score": scores["wer"] + 10 * scores["loss"]}

    return {"evaluate": evaluate if len(clips) else None, "objective": "score"}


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


def evaluate(recogniser: Recogniser, options: Options, split: str | None) -> dict[str, float]:
    corpus = corpora.for_scoring(options, split)
    with world.current().first_goes_first():
        clips = recogniser.clips(corpus.utterances, options)
    corpora.require_some(clips, corpus, "score")
    say_problems(problems := corpus.problems + clips.problems, "'halfstep check' lists them all.")
    return score(recogniser, clips) | {"left_out": len(problems)}


def transcribe(recogniser: Recogniser, blocks: Iterable[Floats], timed: bool) -> Iterator[Word]:
    """The words of audio of any length, which is held a window at a time."""
    rate = recogniser.sample_rate
    for start, samples in pauses.windows(blocks, rate, recogniser.window_seconds):
        if np.abs(samples).max(initial=0) > _SILENCE:  # Whisper invents words for silence
            for word in recogniser.words(samples, timed):
                times = (start + min(at, len(samples) / rate) for at in (word.start, word.end))
                yield Word(word.text, *times)
