"""``halfstep check``: what a corpus holds, and what is wrong with it."""

import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.corpus.layouts.splits import Reader
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.utterance import Problem, Utterance, kind_of
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.waveform import Waveform
from halfstep.data.text.units import normalise

Measured = Sequence[tuple[Utterance, float]]
"""With the seconds of audio that each really holds."""

_RARE = 3
_MOST_CHARACTERS_SHOWN = 300


def measured(recordings: Recordings) -> Measured:
    return [(recordings.utterances[row], recordings.seconds_of(row)) for row in recordings.rows]


def overlap(first: Measured, second: Measured) -> dict[str, int]:
    """How many recordings, speakers and texts of ``second`` are in ``first`` too.

    A copy under another name counts as the same recording: it has the same text and length.
    """
    plain = [[(normalise(u.text, "lower"), seconds) for u, seconds in s] for s in (first, second)]
    sources, copies = {u.audio for u, _ in first}, {pair for pair in plain[0] if pair[0]}
    texts, pairs = {text for text, _ in copies}, zip(second, plain[1], strict=True)
    speakers = [{u.speaker for u, _ in part if u.speaker} for part in (first, second)]
    # Recorders that stop at round lengths make equal lengths common, and so no evidence.
    distinct = len({seconds for _, seconds in first}) > len(first) / 2
    return {
        "recordings": sum(u.audio in sources or (distinct and p in copies) for (u, _), p in pairs),
        "speakers": len(speakers[0] & speakers[1]),
        "texts": sum(text in texts for text, _ in plain[1]),
    }


@dataclass(frozen=True)
class Checked:
    usable: Measured
    problems: list[Problem]

    def listing(self) -> list[dict[str, Any]]:
        return [
            {"id": u.id, "text": u.text, "speaker": u.speaker, "seconds": seconds, "split": u.split}
            for u, seconds in self.usable
        ]

    def summary(self) -> dict[str, Any]:
        splits = defaultdict[str, list[tuple[Utterance, float]]](list)
        for pair in self.usable:
            splits[pair[0].split or ""].append(pair)
        named = sorted(filter(None, splits), key=lambda name: (kind_of(name) != "train", name))
        lengths = np.percentile([s for _, s in self.usable] or [0], [0, 50, 95, 100]).tolist()
        text = unicodedata.normalize("NFC", "".join(u.text for u, _ in self.usable))
        return {
            **_amount(self.usable),
            "lengths": dict(zip(("min", "median", "p95", "max"), lengths, strict=True)),
            "characters": dict(sorted(Counter(text).items())),
            "splits": {name: _amount(splits[name]) for name in named},
            "overlap": [
                {"splits": [a, b], **overlap(splits[a], splits[b])}
                for a, b in itertools.combinations(named, 2)
                if kind_of(a) != kind_of(b)
            ],
            "problems": [{"id": problem.id, "cause": problem.cause} for problem in self.problems],
        }

    def lines(self) -> Iterator[str]:
        summary = self.summary()
        yield from (f"{problem.id}: {problem.cause}" for problem in self.problems)
        if self.usable:
            yield from (f"{name}: {_in_words(part)}" for name, part in summary["splits"].items())
            yield (
                "Lengths: {min:.1f} to {max:.1f} s, median {median:.1f} s, 95% within {p95:.1f} s"
            ).format(**summary["lengths"])
            counts = {c: n for c, n in summary["characters"].items() if c != " "}
            if counts:
                yield f"Characters ({len(counts)}): {_shown(list(counts))}"
            rare = [c for c, n in counts.items() if n <= _RARE]
            if rare and sum(counts.values()) > 2000:
                yield f"Seen {_RARE} times or fewer: {_shown(rare)}"
        for shared in summary["overlap"]:
            yield (
                "{splits[1]} shares with {splits[0]}: {recordings} recordings, {speakers} "
                "speakers, {texts} texts"
            ).format(**shared)
        yield f"{_in_words(summary)}, {len(self.problems)} problems"


def check(sources: Sequence[Path], allow_commands: bool, encoding: str | None = None) -> Checked:
    """Every utterance of every split, under the checks that hold for any recipe."""
    corpus = Reader(allow_commands, encoding=encoding).split(sources, "all", or_all=True)
    audio, texts = [u.audio for u in corpus.utterances], [u.text for u in corpus.utterances]
    lengths = FeatureCache(0).features(audio, Waveform(), lengths_only=True)
    found = Recordings(corpus.utterances, lengths, [normalise(text, "lower") for text in texts])
    return Checked(measured(found), corpus.problems + found.problems)


def _amount(part: Measured) -> dict[str, Any]:
    return {
        "utterances": len(part),
        "seconds": sum(seconds for _, seconds in part),
        "speakers": len({u.speaker for u, _ in part if u.speaker}),
    }


def _in_words(amount: dict[str, Any]) -> str:
    return (
        f"{amount['utterances']} usable utterances, {amount['seconds'] / 3600:.2f} h, "
        f"{amount['speakers']} named speakers"
    )


def _shown(characters: list[str]) -> str:
    """Invisible characters and lone accents by their code points."""
    shown = (
        f"U+{ord(c):04X}" if unicodedata.category(c)[0] in "CZM" else c
        for c in characters[:_MOST_CHARACTERS_SHOWN]
    )
    return " ".join(shown) + (" ..." if characters[_MOST_CHARACTERS_SHOWN:] else "")
