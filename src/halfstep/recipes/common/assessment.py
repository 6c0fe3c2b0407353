"""``halfstep evaluate`` for a recogniser: its errors, how sure they are, and who causes them."""

import time
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from halfstep.data.corpus.utterance import Corpus, say_problems
from halfstep.decoding import scoring, statistics
from halfstep.engine.options import Options
from halfstep.recipes.common import corpora, recognition
from halfstep.recipes.common.recognition import Recogniser, Result
from halfstep.runtime import distributed
from halfstep.runtime.errors import UsageError


@dataclass(frozen=True)
class Assessment:
    results: list[Result]
    left_out: int
    seconds_taken: float

    @classmethod
    def of(cls, recogniser: Recogniser, corpus: Corpus, options: Options) -> "Assessment":
        with distributed.current().first_goes_first():
            clips = recogniser.clips(corpus.utterances, options)
        corpora.require_some(clips, corpus, "score")
        problems = corpus.problems + clips.problems
        say_problems(problems, "'halfstep check' lists them all.")
        start = time.perf_counter()
        results = recognition.listen(recogniser, clips)
        return cls(results, len(problems), time.perf_counter() - start)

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
