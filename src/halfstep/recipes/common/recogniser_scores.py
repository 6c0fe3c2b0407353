"""Scoring a recogniser on a set of clips, and validating it during training."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from halfstep.data.batching.plan import Indices, MicroBatcher
from halfstep.data.text.units import normalise
from halfstep.decoding import scoring
from halfstep.precision import inference
from halfstep.recipes.common.recognition import ClipSet, TimedRecogniser, Transcript
from halfstep.recipes.common.validation import batch_factor, map_over_processes
from halfstep.runtime.system import files

_BATCH_SECONDS = 60.0
_MIN_CLIP_SECONDS = 1.0
"""A shorter clip counts as this long, which bounds the number of clips in a batch."""
_WORST_LISTED = 20


@dataclass(frozen=True)
class Result:
    """One utterance's reference and hypothesis, both normalised for scoring."""

    id: str
    speaker: str | None
    seconds: float
    reference: str
    hypothesis: Transcript

    @property
    def errors(self) -> int:
        """The number of word errors."""
        return scoring.word_errors(self.reference, self.hypothesis.text)

    @property
    def word_count(self) -> int:
        """The number of words in the reference."""
        return len(self.reference.split())


def normalise_for_scoring(text: str) -> str:
    """Drop a text's case and punctuation."""
    return normalise(text, "lower")


def scoring_batches(clips: ClipSet, model: nn.Module) -> list[Indices]:
    """Divide the clips' indices into batches of similar lengths that suit the model's device."""
    seconds = np.maximum(clips.seconds, _MIN_CLIP_SECONDS)
    batcher = MicroBatcher(_BATCH_SECONDS * batch_factor(model))
    return batcher(np.arange(len(clips)), seconds)


def recognise_all(recogniser: TimedRecogniser, clips: ClipSet) -> list[Result]:
    """Transcribe every clip, and give the results in the clips' order, on every process.

    The processes share the batches, which are the same for any number of processes.
    """

    def recognise_batch(indices: Indices) -> dict[int, Result]:
        transcripts = recogniser.recognise([clips[index] for index in indices])
        results = {}
        for index, transcript in zip(indices, transcripts, strict=True):
            row = clips.rows[index]
            results[row] = Result(
                id=clips.utterances[row].id,
                speaker=clips.utterances[row].speaker,
                seconds=clips.seconds_of(row),
                reference=normalise_for_scoring(clips.texts[row]),
                hypothesis=replace(transcript, text=normalise_for_scoring(transcript.text)),
            )
        return results

    results_by_row = {}
    with inference.casting_weights_once():
        batches = scoring_batches(clips, recogniser.model)
        for results in map_over_processes(recognise_batch, batches):
            results_by_row.update(results)
    return [results_by_row[row] for row in clips.rows]


def error_rates(results: Iterable[Result]) -> dict[str, float]:
    """Give the WER and CER, with the counts behind them."""
    pairs = ((result.reference, result.hypothesis.text) for result in results)
    return scoring.error_rates(scoring.count_errors(pairs))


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
        self._results = recognise_all(self._recogniser, self._clips)
        scores = error_rates(self._results)
        scores["loss"] = mean_loss(self._results)
        # A small development set's WER moves in jumps, and stays at 100 early on; its loss helps.
        scores["score"] = scores["wer"] + self._recogniser.loss_weight * scores["loss"]
        return scores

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
