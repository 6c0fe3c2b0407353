"""``halfstep check``: what a corpus holds, and what is wrong with it."""

import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.data.corpus.layouts.splits import CorpusReader
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.records import Corpus, Problem, Utterance
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.waveform import Waveform
from halfstep.data.text import tags
from halfstep.data.text.normaliser import Normaliser
from halfstep.runtime.system.console import say

Measured = Sequence[tuple[Utterance, float]]
"""Utterances, each with the seconds of audio that it really holds."""

_normalise = Normaliser()

_RARE_COUNT = 3
_CHARACTERS_TO_JUDGE_RARITY = 2000
_MAX_CHARACTERS_SHOWN = 300


@dataclass(frozen=True)
class Verification:
    """What ``--model`` found, beside the problems with single utterances."""

    notes: list[str]
    unjudged: list[str]
    """The ids of the utterances that the model is too weak for."""
    corpus_problem: Problem | None = None
    """One that is no utterance's own, and so leaves none out."""

    def say(self) -> None:
        """Print what concerns several utterances."""
        for note in self.notes:
            say(note)
        if self.corpus_problem:
            say(f"{self.corpus_problem.id}: {self.corpus_problem.cause}.")


@dataclass(frozen=True)
class Checked:
    """The result of checking a corpus, in the three forms that the command prints."""

    usable: Measured
    problems: list[Problem]
    readings: list[Reading]
    verification: Verification | None = None

    @classmethod
    def of(cls, corpus: Corpus, recordings: Recordings) -> "Checked":
        """Gather what was found in reading a corpus, and then its audio."""
        return cls(measured(recordings), corpus.problems + recordings.problems, corpus.readings)

    def listing(self) -> list[dict[str, Any]]:
        """Return a JSON object for each usable utterance, for ``--list``."""
        return [
            {"id": u.id, "text": u.text, "speaker": u.speaker, "seconds": seconds, "split": u.split}
            for u, seconds in self.usable
        ]

    def summary(self) -> dict[str, Any]:
        """Return the corpus's statistics and problems, for ``--json``."""
        splits = _by_split(self.usable)
        text = unicodedata.normalize("NFC", "".join(u.text for u, _ in self.usable))
        overlaps = [
            {"splits": [first, second], **overlap(splits[first], splits[second])}
            for first, second in itertools.combinations(splits, 2)
            if split_kind(first) != split_kind(second)
        ]
        verified = {}
        if self.verification:
            verified = {"notes": self.verification.notes, "unjudged": self.verification.unjudged}
        return {
            **_totals(self.usable),
            "lengths": _length_percentiles(self.usable),
            "characters": dict(sorted(Counter(text).items())),
            "tags": dict(tags.count(u.text for u, _ in self.usable).most_common()),
            "splits": {name: _totals(part) for name, part in splits.items()},
            "overlap": overlaps,
            "readings": [asdict(reading) for reading in self.readings],
            "problems": [
                {"id": problem.id, "cause": problem.cause} for problem in self._all_problems
            ],
            **verified,
        }

    def lines(self) -> Iterator[str]:
        """Yield the summary as lines for a terminal."""
        summary = self.summary()
        for reading in self.readings:
            yield reading.line()
        for problem in self._all_problems:
            yield f"{problem.id}: {problem.cause}"
        if self.usable:
            for name, totals in summary["splits"].items():
                yield f"{name}: {_describe_totals(totals)}"
            yield (
                "Lengths: {min:.1f} to {max:.1f} s, median {median:.1f} s, 95% within {p95:.1f} s"
            ).format(**summary["lengths"])
            yield from _describe_characters(summary["characters"])
        if summary["tags"]:
            yield f"Tags, which are not scored: {tags.describe(Counter(summary['tags']))}"
        for shared in summary["overlap"]:
            yield (
                "{splits[1]} shares with {splits[0]}: {recordings} recordings, {speakers} "
                "speakers, {texts} texts"
            ).format(**shared)
        yield from summary.get("notes", ())
        yield f"{_describe_totals(summary)}, {len(self._all_problems)} problems"

    @property
    def _all_problems(self) -> list[Problem]:
        of_corpus = self.verification.corpus_problem if self.verification else None
        return [*self.problems, of_corpus] if of_corpus else self.problems


def check(sources: Sequence[Path], reader: CorpusReader) -> Checked:
    """Put every utterance of every split through the checks that hold for any recipe."""
    corpus = reader.split(sources, "all", or_all=True)
    audio = [u.audio for u in corpus.utterances]
    lengths = FeatureCache(budget_bytes=0).features(audio, Waveform(), lengths_only=True)
    texts = [_normalise(u.text) for u in corpus.utterances]
    return Checked.of(corpus, Recordings(corpus.utterances, lengths, texts))


def measured(recordings: Recordings) -> Measured:
    """Pair each utterance in use with its duration."""
    return [(recordings.utterances[row], recordings.seconds_of(row)) for row in recordings.rows]


def shared_recordings(train: Recordings, valid: Recordings) -> int:
    """Count the recordings of ``valid`` that are in ``train`` too, as ``overlap`` does."""
    of_valid = measured(valid)
    if not train.checks_on_read:
        return overlap(measured(train), of_valid)["recordings"]

    def among_candidates() -> int:
        seconds = np.asarray(train.seconds)
        lengths_vary = _lengths_vary(seconds)
        is_suspect = np.isin(seconds, valid.seconds if lengths_vary else [])
        # One row stands for all that have the same audio, of which there may be very many.
        wanted = {
            (str(u.audio.path), u.audio.start, u.audio.end, u.audio.channel) for u, _ in of_valid
        }
        parts = zip(*map(train.column, ("path", "start", "end", "channel")), strict=True)
        index_of_part = {part: index for index, part in enumerate(parts) if part in wanted}
        is_suspect[list(index_of_part.values())] = True
        rows = train.row_array[is_suspect].tolist()
        suspects = [(train.utterances[row], train.seconds_of(row)) for row in rows]
        return overlap(suspects, of_valid, lengths_vary)["recordings"]

    return train.remembered("overlap", of_valid, among_candidates)


def _lengths_vary(seconds: Sequence[float] | NDArray[np.float64]) -> bool:
    """Tell whether equal lengths are rare. Recorders that stop at round ones make them common."""
    return len(np.unique(seconds)) > len(seconds) / 2


def overlap(first: Measured, second: Measured, lengths_vary: bool | None = None) -> dict[str, int]:
    """Count the recordings, speakers and texts of ``second`` that are in ``first`` too.

    A copy under another name counts as the same recording: it has the same text and length.
    """
    sources = {u.audio for u, _ in first}
    lengths_by_text: defaultdict[str, set[float]] = defaultdict(set)
    for utterance, seconds in first:
        lengths_by_text[_normalise(utterance.text)].add(seconds)
    lengths_by_text.pop("", None)
    if lengths_vary is None:
        lengths_vary = _lengths_vary([seconds for _, seconds in first])

    recordings = 0
    texts = 0
    for utterance, seconds in second:
        lengths = lengths_by_text.get(_normalise(utterance.text), set())
        if lengths:
            texts += 1
        if utterance.audio in sources or (lengths_vary and seconds in lengths):
            recordings += 1
    speakers = len(_speakers(first) & _speakers(second))
    return {"recordings": recordings, "speakers": speakers, "texts": texts}


def _speakers(part: Measured) -> set[str]:
    return {u.speaker for u, _ in part if u.speaker}


def _by_split(usable: Measured) -> dict[str, Measured]:
    """Group by split, the training splits first. What has no split is left out."""
    splits = defaultdict(list)
    for utterance, seconds in usable:
        if utterance.split:
            splits[utterance.split].append((utterance, seconds))
    names = sorted(splits, key=lambda name: (split_kind(name) != "train", name))
    return {name: splits[name] for name in names}


def _length_percentiles(usable: Measured) -> dict[str, float]:
    durations = [seconds for _, seconds in usable] or [0]
    shortest, median, p95, longest = np.percentile(durations, [0, 50, 95, 100]).tolist()
    return {"min": shortest, "median": median, "p95": p95, "max": longest}


def _totals(part: Measured) -> dict[str, float]:
    return {
        "utterances": len(part),
        "seconds": sum(seconds for _, seconds in part),
        "speakers": len(_speakers(part)),
    }


def _describe_totals(totals: dict[str, float]) -> str:
    return (
        f"{totals['utterances']} usable utterances, {totals['seconds'] / 3600:.2f} h, "
        f"{totals['speakers']} named speakers"
    )


def _describe_characters(all_counts: dict[str, int]) -> Iterator[str]:
    counts = {character: count for character, count in all_counts.items() if character != " "}
    if counts:
        yield f"Characters ({len(counts)}): {_show(list(counts))}"
    rare = [character for character, count in counts.items() if count <= _RARE_COUNT]
    if rare and sum(counts.values()) > _CHARACTERS_TO_JUDGE_RARITY:
        yield f"Seen {_RARE_COUNT} times or fewer: {_show(rare)}"


def _show(characters: list[str]) -> str:
    """List characters, with code points for the invisible ones and for lone accents."""
    shown = []
    for character in characters[:_MAX_CHARACTERS_SHOWN]:
        is_invisible = unicodedata.category(character)[0] in "CZM"
        shown.append(f"U+{ord(character):04X}" if is_invisible else character)
    if len(characters) > _MAX_CHARACTERS_SHOWN:
        shown.append("...")
    return " ".join(shown)
