"""Praat's TextGrid, in its long and its short text form."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from halfstep.data.corpus.reading import quote
from halfstep.data.corpus.records import BadRow
from halfstep.data.corpus.subtitles.cues import Cue, Subtitles
from halfstep.data.text import tags
from halfstep.runtime.errors import UsageError

SUFFIX = ".textgrid"
RESAVE = "In Praat, use 'Save as text file'."

# The two forms differ only in words and indices, which Praat itself skips.
_VALUE = re.compile(
    r'"(?P<text>(?:[^"]++|"")*+)"'
    r"|(?<![^\s=])(?P<number>[-+]?(?:\d++[.,]?\d*+|\.\d++)(?:[eE][-+]?\d{1,2})?)(?!\S)"
    r"|![^\n]*+|\[[^\[\]\n]*+\]"
)
_SILENCES = ("sil", "sp", "spn", "pau")
_NOT_WORDS = re.compile(
    r"(?<![a-z])(?:phon(?:e|eme|etic)?|segment|syll(?:able)?|ipa|mau|kan|tone|break|pos|gloss"
    r"|translation|note|comment|misc|noise|event|speaker$|emotion)s?(?![a-z])"
)
_KIND_OF_TIER = re.compile(
    r"(?:^|[ _@-]+)(?:word|sentence|utterance|utt|phrase|ipu|transcript(?:ion)?|text|speech"
    r"|ortho(?:graphy|graphic)?|ort(?:-mau)?|default|silence)s?$",
    re.IGNORECASE,
)
_SAME_SPEECH = 0.9
"""A tier that lies within another for this share of its time describes the same speech."""
_LONGEST_WORD_SECONDS = 0.8
_PAUSE_SECONDS = 0.3
_PHRASE_SECONDS = 15.0


@dataclass(frozen=True)
class _Tier:
    name: str
    cues: list[Cue]


def parse(path: Path, lines: Sequence[str], tier: str | None = None) -> Subtitles:
    """Read the intervals that have words, from the tier so named or else from each speaker's."""
    subtitles = Subtitles(path)
    values = _Values(path, "\n".join(lines))
    tiers = [one for one in _read_tiers(values, subtitles) if one.cues]
    chosen = [one for one in tiers if one.name == tier] if tier else _spoken_tiers(tiers)
    if tiers and not chosen:
        wanted = f"the name {quote(tier)}" if tier else "words"
        raise UsageError(
            f"{path} has no tier with {wanted}. Choose one with --columns text=TIER: "
            f"{_names(tiers)}."
        )
    if len(chosen) < len(tiers):
        subtitles.notes.append(
            f"Of the tiers {_names(tiers)}, the text is that of {_names(chosen)}. Choose another "
            "with --columns text=TIER."
        )
    for one in chosen:
        speaker = _KIND_OF_TIER.sub("", one.name) or None
        cues = _as_phrases(one.cues) if _has_single_words(one) else one.cues
        subtitles.cues += [replace(cue, speaker=speaker) for cue in cues]
    subtitles.cues.sort(key=lambda cue: cue.start)
    return subtitles


class _Values:
    """The texts and numbers of a file, to be taken in turn."""

    def __init__(self, path: Path, content: str) -> None:
        self.path = path
        self.line = 1
        """That of the last value taken."""
        self._content = content
        self._position = 0
        self._matches = (match for match in _VALUE.finditer(content) if match.lastgroup)

    def text(self) -> str:
        return self._take("text").replace('""', '"')

    def number(self) -> float:
        return float(self._take("number").replace(",", "."))

    def is_used_up(self) -> bool:
        return next(self._matches, None) is None

    def _take(self, kind: str) -> str:
        match = next(self._matches, None)
        if match is None:
            raise UsageError(f"{self.path} is cut short after line {self.line}. {RESAVE}")
        self.line += self._content.count("\n", self._position, match.start())
        self._position = match.start()
        if match.lastgroup != kind:
            raise UsageError(f"{self.path} lacks a {kind} in or just before line {self.line}.")
        return match[kind]


def _read_tiers(values: _Values, subtitles: Subtitles) -> Iterator[_Tier]:
    if not values.text().startswith("ooTextFile") or values.text() != "TextGrid":
        raise UsageError(f"{values.path} is not a TextGrid in the long or short form. {RESAVE}")
    _skip_span(values)
    for _ in range(int(values.number())):
        has_intervals = values.text() == "IntervalTier"
        name = values.text().strip()
        _skip_span(values)
        size = int(values.number())
        if has_intervals:
            yield _Tier(name, list(_read_intervals(values, size, subtitles)))
            continue
        for _ in range(size):  # points, which have no length
            values.number()
            values.text()
    if not values.is_used_up():
        raise UsageError(f"{values.path} goes on after line {values.line}, beyond its own sizes.")


def _skip_span(values: _Values) -> None:
    values.number()
    values.number()


def _read_intervals(values: _Values, size: int, subtitles: Subtitles) -> Iterator[Cue]:
    for _ in range(size):
        start = max(values.number(), 0.0)
        line = values.line
        end = values.number()
        text = " ".join(values.text().split())
        if text in _SILENCES or not any(map(str.isalnum, tags.remove(text))):
            continue
        try:
            yield Cue(start, end, text, line)
        except BadRow as cause:
            subtitles.add_problem(line, cause)


def _spoken_tiers(tiers: Sequence[_Tier]) -> list[_Tier]:
    """Choose one tier for each speaker: sentences rather than words, and else the first."""
    candidates = [tier for tier in tiers if not _NOT_WORDS.search(tier.name.lower())]
    chosen: list[_Tier] = []
    for tier in sorted(candidates, key=_has_single_words):
        if all(_share_within(tier, other) < _SAME_SPEECH for other in chosen):
            chosen.append(tier)
    return chosen


def _share_within(tier: _Tier, other: _Tier) -> float:
    """Give the share of a tier's time during which ``other`` has text too."""
    edges = [time for cue in other.cues for time in (cue.start, cue.end)]
    steps = [step for cue in other.cues for step in (0, cue.end - cue.start)]
    spans = np.array([(cue.start, cue.end) for cue in tier.cues])
    covered_until = np.interp(spans, edges, np.cumsum(steps))
    return float(np.diff(covered_until).sum() / np.diff(spans).sum())


def _has_single_words(tier: _Tier) -> bool:
    # By length too, since a sentence in Chinese has no spaces either.
    is_short = statistics.median(cue.end - cue.start for cue in tier.cues) < _LONGEST_WORD_SECONDS
    return is_short and statistics.median(cue.text.count(" ") for cue in tier.cues) == 0


def _as_phrases(words: Sequence[Cue]) -> list[Cue]:
    """Join the words between pauses."""
    phrases = [words[0]]
    for word in words[1:]:
        phrase = phrases[-1]
        goes_on = 0 <= round(word.start - phrase.end, 3) < _PAUSE_SECONDS
        if goes_on and word.end - phrase.start <= _PHRASE_SECONDS:
            phrases[-1] = replace(phrase, end=word.end, text=f"{phrase.text} {word.text}")
        else:
            phrases.append(word)
    return phrases


def _names(tiers: Sequence[_Tier]) -> str:
    return ", ".join(quote(tier.name) for tier in tiers)
