"""``halfstep evaluate`` for a recogniser: its errors, their uncertainty, and each speaker's."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from halfstep.data import audio
from halfstep.data.audio import BadAudio
from halfstep.data.corpus.records import Corpus, Problem
from halfstep.data.text.normaliser import Normaliser
from halfstep.data.text.scripts import display_width
from halfstep.decoding import scoring, statistics
from halfstep.engine.options import RunOptions
from halfstep.precision import inference
from halfstep.precision.formats import Numerics
from halfstep.recipes import loading
from halfstep.recipes.capabilities import Recogniser
from halfstep.recipes.common import corpora, normalising, recogniser_scores
from halfstep.recipes.common.options import SearchOptions
from halfstep.recipes.common.recogniser_scores import Result
from halfstep.recipes.common.recognition import MAX_WHOLE_SECONDS, TimedRecogniser, Transcript
from halfstep.runtime import distributed
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import track, warn


@dataclass(frozen=True)
class Assessment:
    """A recogniser's results on a corpus."""

    results: list[Result]
    left_out: int
    """How many utterances could not be scored."""
    seconds_taken: float
    has_loss: bool = True
    """A user's recogniser gives text only."""
    is_normalised: bool = True

    @property
    def errors(self) -> list[int]:
        """The number of word errors in each utterance."""
        return [result.errors for result in self.results]

    @property
    def word_counts(self) -> list[int]:
        """The number of words in each reference."""
        return [result.word_count for result in self.results]

    @property
    def speed(self) -> float:
        """Seconds of audio recognised in a second, not counting feature extraction."""
        return sum(result.seconds for result in self.results) / self.seconds_taken

    def scores(self, nbest: int | None = None) -> dict[str, Any]:
        """Give what ``evaluate --json`` prints. With ``nbest``, that has the oracle WER."""
        by_characters = recogniser_scores.is_scored_by_characters(self.results)
        scores: dict[str, Any] = recogniser_scores.error_rates(self.results, by_characters)
        if self.has_loss:
            scores["loss"] = recogniser_scores.mean_loss(self.results)
        scores["left_out"] = self.left_out
        if by_characters:
            scores["cer_interval"] = self._cer_interval()
        scores["wer_interval"] = statistics.interval(self.errors, self.word_counts)
        if nbest:
            oracle_errors = sum(_oracle_errors(result, nbest) for result in self.results)
            scores["oracle_wer"] = 100 * oracle_errors / max(scores["words"], 1)

        by_speaker = defaultdict(list)
        for result in self.results:
            if result.speaker:
                by_speaker[result.speaker].append(result)
        if by_speaker:
            scores["speakers"] = {
                speaker: recogniser_scores.error_rates(results, by_characters)
                for speaker, results in by_speaker.items()
            }
        return scores

    def _cer_interval(self) -> list[float]:
        counts = [result.errors_and_length(by_characters=True) for result in self.results]
        errors, lengths = zip(*counts, strict=True)
        return statistics.interval(errors, lengths)

    def ignoring_spelling(self) -> "Assessment":
        """Give the assessment in which "12" and "twelve", and the like, are the same."""
        return replace(self, results=[result.respelled() for result in self.results])

    def spelling_notice(self) -> str | None:
        """Give a sentence if much of the error rate is, or may be, only spelling."""
        return recogniser_scores.spelling_notice(self.results) if self.is_normalised else None

    def compare_with(self, other: "Assessment") -> dict[str, Any]:
        """Compare with another recogniser by a paired test, on the utterances that both scored.

        ``wer`` is the other's, and so is ``cer`` where that is the score and is what is compared.
        A negative ``difference`` favours this one.
        """
        ours, theirs = self._paired_with(other)
        by_characters = recogniser_scores.is_scored_by_characters(ours)
        differences = []
        lengths = []
        for result, other_result in zip(ours, theirs, strict=True):
            errors, length = result.errors_and_length(by_characters)
            other_errors, _ = other_result.errors_and_length(by_characters)
            differences.append(errors - other_errors)
            lengths.append(length)
        other_rates = recogniser_scores.error_rates(theirs, by_characters)
        return {
            **{name: other_rates[name] for name in (("cer", "wer") if by_characters else ("wer",))},
            "utterances": len(differences),
            "difference": 100 * sum(differences) / max(sum(lengths), 1),
            "difference_interval": statistics.interval(differences, lengths),
            "utterances_differing": sum(1 for difference in differences if difference),
            "p": statistics.paired_p(differences),
        }

    def _paired_with(self, other: "Assessment") -> tuple[list[Result], list[Result]]:
        """Give both recognisers' results for the utterances that they scored on one reference."""
        other_results = {(result.id, result.reference): result for result in other.results}
        ours = [result for result in self.results if (result.id, result.reference) in other_results]
        if not ours:
            raise UsageError("The two models could score no utterance in common.")
        if len(ours) < len(self.results):
            warn(
                f"The comparison is on {len(ours):,} of {len(self.results):,} utterances. The "
                "other model cannot score the rest, or normalises their text otherwise."
            )
        return ours, [other_results[result.id, result.reference] for result in ours]

    def aligned_errors(self) -> str:
        """List the utterances with errors, worst first, each hypothesis under its reference."""
        wrong = recogniser_scores.worst_first(self.results)
        return "\n".join(_format_alignment(result) for result in wrong)


def assess(
    model: Path,
    options: RunOptions,
    corpus: Corpus,
    search: SearchOptions | None = None,
    recipe: str | None = None,
) -> Assessment:
    """Open a recogniser, and transcribe a corpus with it."""
    distributed.join(hardware.pick_device(options.device))
    recogniser = loading.load_recogniser(model, options, search, recipe, corpus.utterances)
    numerics = loading.numerics_for(model, recogniser.model, options.precision)
    with torch.no_grad():
        if isinstance(recogniser, TimedRecogniser):
            normaliser = normalising.for_scoring(options, corpus.utterances, recogniser.normaliser)
            recogniser.normaliser = normaliser
            assessment = _assess_in_batches(recogniser, corpus, options, numerics)
            return replace(assessment, is_normalised=normaliser.is_on)
        normaliser = normalising.for_scoring(options, corpus.utterances, Normaliser())
        job = partial(_assess_one_by_one, recogniser, corpus, normaliser)
        return inference.run(job, recogniser.model, numerics)


def _assess_in_batches(
    recogniser: TimedRecogniser, corpus: Corpus, options: RunOptions, numerics: Numerics
) -> Assessment:
    with distributed.current().main_process_first():
        clips = recogniser.clips(corpus.utterances, options)
    problems = corpora.report_unusable(clips, corpus)
    start = time.perf_counter()
    job = partial(recogniser_scores.recognise_all, recogniser, clips)
    results = inference.run(job, recogniser.model, numerics, is_finite=_has_no_nan)
    return Assessment(results, left_out=len(problems), seconds_taken=time.perf_counter() - start)


def _has_no_nan(results: list[Result]) -> bool:
    """A loss is infinite if the model cannot give the labels."""
    return not any(math.isnan(result.hypothesis.loss) for result in results)


def _assess_one_by_one(
    recogniser: Recogniser, corpus: Corpus, normaliser: Normaliser
) -> Assessment:
    problems = list(corpus.problems)
    results = []
    start = time.perf_counter()
    for utterance in track(corpus.utterances, len(corpus.utterances), "Transcribing"):
        if not normaliser(utterance.text):
            problems.append(Problem(utterance.id, "the transcript is empty"))
            continue
        try:
            samples, sample_rate = audio.read(utterance.audio, MAX_WHOLE_SECONDS)
            audio.require_sound(samples)
        except BadAudio as cause:
            problems.append(Problem(utterance.id, str(cause)))
            continue
        text = recogniser.transcribe(samples, sample_rate)
        seconds = len(samples) / sample_rate
        results.append(Result.of(utterance, seconds, utterance.text, Transcript(text), normaliser))
    seconds_taken = time.perf_counter() - start

    corpora.say_left_out(problems)
    if not results:
        raise UsageError("No utterance is left to score. Fix the problems named above.")
    return Assessment(
        results,
        left_out=len(problems),
        seconds_taken=seconds_taken,
        has_loss=False,
        is_normalised=normaliser.is_on,
    )


def _oracle_errors(result: Result, nbest: int) -> int:
    """Give the fewest word errors of any of the ``nbest`` best hypotheses."""
    errors = [result.errors]
    for text in result.hypothesis.alternatives[: nbest - 1]:
        errors.append(scoring.word_errors(result.reference, text))
    return min(errors)


def _format_alignment(result: Result) -> str:
    """Give a title, then the reference, the hypothesis and the kinds of error, in columns."""
    columns = [("REF", "HYP", "")]
    for expected, actual in scoring.alignment(result.reference, result.hypothesis.text):
        columns.append((expected or "*", actual or "*", _error_letter(expected, actual)))
    padded_columns = [_padded(column) for column in columns]

    lines = [f"{result.id}: {result.errors} error(s) in {result.word_count} word(s)"]
    lines += [" ".join(row) for row in zip(*padded_columns, strict=True)]
    return "".join(f"{line.rstrip()}\n" for line in lines)


def _error_letter(expected: str | None, actual: str | None) -> str:
    """Give sclite's letter for an insertion, a deletion or a substitution."""
    if expected == actual:
        return ""
    if expected is None:
        return "I"
    if actual is None:
        return "D"
    return "S"


def _padded(cells: tuple[str, ...]) -> list[str]:
    width = max(display_width(cell) for cell in cells)
    return [cell + " " * (width - display_width(cell)) for cell in cells]
