"""``halfstep evaluate`` for a recogniser: its errors, how sure they are, and who causes them."""

import math
import time
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from halfstep.data import audio
from halfstep.data.audio import BadAudio
from halfstep.data.corpus.utterance import Corpus, Problem, say_problems
from halfstep.decoding import scoring, statistics
from halfstep.engine.options import RunOptions
from halfstep.recipes import loading
from halfstep.recipes.capabilities import Recogniser
from halfstep.recipes.common import corpora, recognition
from halfstep.recipes.common.options import SearchOptions
from halfstep.recipes.common.recognition import Heard, Result, TimedRecogniser
from halfstep.runtime import distributed
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import track


@dataclass(frozen=True)
class Assessment:
    results: list[Result]
    left_out: int
    seconds_taken: float
    has_loss: bool = True
    """A user's recogniser gives text only."""

    @property
    def errors(self) -> list[int]:
        return [result.errors for result in self.results]

    @property
    def words(self) -> list[int]:
        return [len(result.reference.split()) for result in self.results]

    @property
    def speed(self) -> float:
        """Seconds of audio recognised in a second, from cached features on."""
        return sum(result.seconds for result in self.results) / self.seconds_taken

    def scores(self, nbest: int | None = None) -> dict[str, Any]:
        scores: dict[str, Any] = recognition.scores_of(self.results) | {"left_out": self.left_out}
        if not self.has_loss:
            del scores["loss"]
        scores["wer_interval"] = statistics.interval(self.errors, self.words)
        if nbest:
            fewest = sum(_fewest_errors(result, nbest) for result in self.results)
            scores["oracle_wer"] = 100 * fewest / max(scores["words"], 1)
        by_speaker = defaultdict(list)
        for result in (result for result in self.results if result.speaker):
            by_speaker[result.speaker].append((result.reference, result.heard.text))
        if by_speaker:
            counts = {who: scoring.count_errors(pairs) for who, pairs in by_speaker.items()}
            scores["speakers"] = {who: scoring.error_rates(found) for who, found in counts.items()}
        return scores

    def against(self, other: "Assessment") -> dict[str, Any]:
        """On the utterances that both could score. A negative difference favours this one."""
        theirs = {(result.id, result.reference): result for result in other.results}
        pairs = [(r, theirs[key]) for r in self.results if (key := (r.id, r.reference)) in theirs]
        if not pairs:
            raise UsageError("The two models could score no utterance in common.")
        gaps = [ours.errors - rival.errors for ours, rival in pairs]
        words = [len(ours.reference.split()) for ours, _ in pairs]
        return {
            "wer": 100 * sum(rival.errors for _, rival in pairs) / max(sum(words), 1),
            "utterances": len(pairs),
            "difference": 100 * sum(gaps) / max(sum(words), 1),
            "difference_interval": statistics.interval(gaps, words),
            "p": statistics.paired_p(gaps),
        }

    def aligned_errors(self) -> str:
        """Each utterance that has errors, worst first, with the texts above one another."""
        wrong = sorted((r for r in self.results if r.errors), key=lambda result: -result.errors)
        return "\n".join(map(_aligned, wrong))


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
    with torch.no_grad(), loading.in_fp32(recogniser.model):
        if isinstance(recogniser, TimedRecogniser):
            return _assess_in_batches(recogniser, corpus, options)
        return _assess_one_by_one(recogniser, corpus)


def _assess_in_batches(
    recogniser: TimedRecogniser, corpus: Corpus, options: RunOptions
) -> Assessment:
    with distributed.current().first_goes_first():
        clips = recogniser.clips(corpus.utterances, options)
    corpora.require_some(clips, corpus, "score")
    problems = corpus.problems + clips.problems
    say_problems(problems, "'halfstep check' lists them all.")
    start = time.perf_counter()
    results = recognition.listen(recogniser, clips)
    return Assessment(results, len(problems), time.perf_counter() - start)


def _assess_one_by_one(recogniser: Recogniser, corpus: Corpus) -> Assessment:
    problems = list(corpus.problems)
    results = []
    start = time.perf_counter()
    for utterance in track(corpus.utterances, len(corpus.utterances), "Transcribing"):
        reference = recognition.as_scored(utterance.text)
        if not reference:
            problems.append(Problem(utterance.id, "the transcript is empty"))
            continue
        try:
            samples, sample_rate = audio.read(utterance.audio, recognition.MAX_WHOLE_SECONDS)
        except BadAudio as cause:
            problems.append(Problem(utterance.id, str(cause)))
            continue
        text = recognition.as_scored(recogniser.transcribe(samples, sample_rate))
        seconds = len(samples) / sample_rate
        heard = Heard(text, loss=math.inf, labels=0)
        results.append(Result(utterance.id, utterance.speaker, seconds, reference, heard))
    say_problems(problems, "'halfstep check' lists them all.")
    if not results:
        raise UsageError("No utterance is left to score. Fix the problems named above.")
    return Assessment(results, len(problems), time.perf_counter() - start, has_loss=False)


def _fewest_errors(result: Result, nbest: int) -> int:
    others = map(recognition.as_scored, result.heard.others[: nbest - 1])
    return min([result.errors, *(scoring.word_errors(result.reference, text) for text in others)])


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(unicodedata.category(character) == "Mn" for character in text)


def _aligned(result: Result) -> str:
    columns: list[Sequence[str]] = [("REF", "HYP", "")]
    for said, heard in scoring.alignment(result.reference, result.heard.text):
        kind = "" if said == heard else "I" if said is None else "D" if heard is None else "S"
        columns.append((said or "*", heard or "*", kind))
    widths = [max(map(_width, column)) for column in columns]
    lines = [
        " ".join(cell + " " * (w - _width(cell)) for cell, w in zip(row, widths, strict=True))
        for row in zip(*columns, strict=True)
    ]
    title = f"{result.id}: {result.errors} error(s) in {len(result.reference.split())} word(s)"
    return "".join(f"{line.rstrip()}\n" for line in (title, *lines))
