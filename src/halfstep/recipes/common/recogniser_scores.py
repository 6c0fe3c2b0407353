"""Scoring a recogniser on a set of clips, and validating it during training."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from halfstep.data.batching.plan import Indices, MicroBatcher
from halfstep.data.corpus.records import Utterance
from halfstep.data.text import scripts, spoken
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding import scoring, spelling
from halfstep.precision import inference
from halfstep.recipes.common.recognition import ClipSet, TimedRecogniser, Transcript
from halfstep.recipes.common.tasks import TRANSLATION_LANGUAGE
from halfstep.recipes.common.validation import batch_factor, map_over_processes
from halfstep.runtime.system import files
from halfstep.runtime.system.console import warn

_BATCH_SECONDS = 60.0
_MIN_CLIP_SECONDS = 1.0
"""A shorter clip counts as this long, which bounds the number of clips in a batch."""
_WORST_LISTED = 20
_NOTABLE_SPELLING_SHARE = 0.2
_NOTABLE_DIGIT_SHARE = 0.1  # less, since one number may stand for several words


@dataclass(frozen=True)
class Result:
    """One utterance's reference and hypothesis, both normalised for scoring."""

    id: str
    speaker: str | None
    seconds: float
    reference: str
    hypothesis: Transcript
    language: str | None = None

    @classmethod
    def of(
        cls,
        utterance: Utterance,
        seconds: float,
        reference: str,
        hypothesis: Transcript,
        normaliser: Normaliser,
    ) -> "Result":
        """Normalise both texts, by the rules of the language that they are written in."""
        normaliser = normaliser.for_row(utterance.language)
        if hypothesis.is_translation:
            normaliser = replace(normaliser, language=TRANSLATION_LANGUAGE)
        normalised = replace(
            hypothesis,
            text=normaliser.for_scoring(hypothesis.text),
            alternatives=tuple(map(normaliser.for_scoring, hypothesis.alternatives)),
        )
        return cls(
            id=utterance.id,
            speaker=utterance.speaker,
            seconds=seconds,
            reference=normaliser.for_scoring(reference),
            hypothesis=normalised,
            language=normaliser.language,
        )

    @property
    def errors(self) -> int:
        """The number of word errors."""
        return scoring.word_errors(self.reference, self.hypothesis.text)

    @property
    def word_count(self) -> int:
        """The number of words in the reference."""
        return len(scripts.tokens(self.reference))

    def errors_and_length(self, by_characters: bool) -> tuple[int, int]:
        """Count the errors and the reference's length, in characters without spaces or in words."""
        if not by_characters:
            return self.errors, self.word_count
        counts = scoring.count_errors([(self.reference, self.hypothesis.text)], by_characters)
        return counts["character_errors"], counts["characters"]

    def respelled(self) -> "Result":
        """Give the result without the differences that are only spelling."""
        reference, text = spelling.respell(self.reference, self.hypothesis.text, self.language)
        alternatives = [
            spelling.respell(self.reference, alternative, self.language)[1]
            for alternative in self.hypothesis.alternatives
        ]
        hypothesis = replace(self.hypothesis, text=text, alternatives=tuple(alternatives))
        return replace(self, reference=reference, hypothesis=hypothesis)


def scoring_batches(clips: ClipSet, model: nn.Module) -> list[Indices]:
    """Divide the clips' indices into batches of similar lengths that suit the model's device."""
    seconds = np.maximum(clips.seconds, _MIN_CLIP_SECONDS)
    batcher = MicroBatcher(_BATCH_SECONDS * batch_factor(model))
    return batcher(np.arange(len(clips)), seconds)


def recognise_all(
    recogniser: TimedRecogniser, clips: ClipSet, progress: str | None = None
) -> list[Result]:
    """Transcribe every clip, and give the results in the clips' order, on every process.

    The processes share the batches, which are the same for any number of processes.
    """

    def recognise_batch(indices: Indices) -> dict[int, Result]:
        transcripts = recogniser.recognise([clips[index] for index in indices])
        results = {}
        for index, transcript in zip(indices, transcripts, strict=True):
            row = clips.rows[index]
            results[row] = Result.of(
                clips.utterances[row],
                clips.seconds_of(row),
                reference=clips.texts[row],
                hypothesis=transcript,
                normaliser=recogniser.normaliser,
            )
        return results

    results_by_row = {}
    with inference.casting_weights_once():
        batches = scoring_batches(clips, recogniser.model)
        for results in map_over_processes(recognise_batch, batches, progress):
            results_by_row.update(results)
    return [results_by_row[row] for row in clips.rows]


def is_scored_by_characters(results: Iterable[Result]) -> bool:
    """Tell whether the references' words are not written apart, so that the CER is the score."""
    return scripts.is_mostly_unspaced(result.reference for result in results)


def error_rates(results: Iterable[Result], by_characters: bool) -> dict[str, float]:
    """Give the WER and CER, with the counts behind them."""
    pairs = ((result.reference, result.hypothesis.text) for result in results)
    return scoring.error_rates(scoring.count_errors(pairs, by_characters), by_characters)


def spelling_notice(results: Sequence[Result]) -> str | None:
    """Give a sentence if much of the error rate is only spelling, with the worst example."""
    by_characters = is_scored_by_characters(results)
    name = "cer" if by_characters else "wer"
    rate = error_rates(results, by_characters)[name]
    if not rate:
        return None
    # The rest of an n-best list plays no part here.
    best = [replace(result, hypothesis=Transcript(result.hypothesis.text)) for result in results]
    respelled = [result.respelled() for result in best]
    true_rate = error_rates(respelled, by_characters)[name]
    if rate - true_rate < _NOTABLE_SPELLING_SHARE * rate:
        return _unspelled_digits_notice(results)
    gains = [before.errors - after.errors for before, after in zip(results, respelled, strict=True)]
    example = results[gains.index(max(gains))]
    return (
        f"Much of the {name.upper()} of {rate:.2f}% is only spelling, such as digits for words: "
        f"without that it is {true_rate:.2f}%, which 'evaluate --ignore-spelling' scores. In "
        f'{example.id}, "{example.reference[:80]}" came out as "{example.hypothesis.text[:80]}".'
    )


def _unspelled_digits_notice(results: Sequence[Result]) -> str | None:
    """Give a sentence if many errors set digits against words, and no number words are at hand."""
    count = 0
    for result in results:
        if not spoken.has_number_words(result.language):
            for expected, actual in scoring.alignment(result.reference, result.hypothesis.text):
                if spoken.has_digits(expected or "") != spoken.has_digits(actual or ""):
                    count += 1
    total = sum(result.errors for result in results)
    if not count or count < _NOTABLE_DIGIT_SHARE * total:
        return None
    return (
        f"{count:,} of the {total:,} errors have digits on one side only, and may be only "
        "spelling. To tell, halfstep needs a --language whose number words it has."
    )


def mean_loss(results: Iterable[Result]) -> float:
    """Give the loss for each label, over the utterances whose labels the model can give."""
    with_loss = [result.hypothesis for result in results if result.hypothesis.loss != math.inf]
    # Sorted, so that the rounding does not depend on the order of the utterances.
    total = sum(sorted(hypothesis.loss for hypothesis in with_loss))
    label_count = sum(hypothesis.label_count for hypothesis in with_loss)
    return total / max(label_count, 1)


def worst_first(results: Sequence[Result]) -> list[Result]:
    """Give the results that have errors, from the most errors to the fewest."""
    wrong = [result for result in results if result.errors]
    return sorted(wrong, key=lambda result: -result.errors)


@dataclass(frozen=True)
class Validation:
    """The fields of a ``Recipe`` that validate a recogniser."""

    evaluate: Callable[[nn.Module], Mapping[str, float]] | None = None
    illustrate: Callable[[nn.Module], Mapping[str, bytes]] | None = None
    objective: str = "score"
    protected: Sequence[str] = ()


def validation(recogniser: TimedRecogniser, clips: ClipSet) -> Validation:
    """Make the validation of a recogniser. Without clips, it does nothing."""
    if not len(clips):
        return Validation()
    validator = _Validator(recogniser, clips)
    return Validation(evaluate=validator.evaluate, illustrate=validator.list_worst)


class _Validator:
    """Scores the recogniser, which holds the model in training, and keeps the latest results."""

    def __init__(self, recogniser: TimedRecogniser, clips: ClipSet) -> None:
        self._recogniser = recogniser
        self._clips = clips
        self._results: list[Result] = []

    def evaluate(self, _model: nn.Module) -> dict[str, float]:
        """Give the error rates, the loss, and the ``score`` that picks the best checkpoint."""
        is_first = not self._results
        self._results = recognise_all(self._recogniser, self._clips)
        if is_first:  # spelling most inflates a pretrained model's score before training
            self._warn_if_spelling_counts()
        by_characters = is_scored_by_characters(self._results)
        scores = error_rates(self._results, by_characters)
        scores["loss"] = mean_loss(self._results)
        # A small development set's WER moves in jumps, and stays at 100 early on; its loss helps.
        error_rate = scores["cer" if by_characters else "wer"]
        scores["score"] = error_rate + self._recogniser.loss_weight * scores["loss"]
        return scores

    def _warn_if_spelling_counts(self) -> None:
        notice = spelling_notice(self._results) if self._recogniser.normaliser.is_on else None
        if notice:
            warn(notice, "spelling")

    def list_worst(self, _model: nn.Module) -> dict[str, bytes]:
        """Give a file with the worst transcripts of the latest validation, for the report."""
        entries = [
            {
                "id": result.id,
                "reference": result.reference,
                "hypothesis": result.hypothesis.text,
                "alignment": scoring.alignment(result.reference, result.hypothesis.text),
            }
            for result in worst_first(self._results)[:_WORST_LISTED]
        ]
        return {"transcripts.json": files.json_bytes(entries)}
