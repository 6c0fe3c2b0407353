"""Words with their times."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from halfstep.data.text import scripts


@dataclass(frozen=True)
class Word:
    """A word, or a token of one, with its place in the audio."""

    text: str
    start: float = 0.0
    end: float = 0.0
    """In seconds, as ``start`` is."""
    is_joined: bool = False
    """Whether it follows the word before without a space, as words do in Chinese or Thai."""
    confidence: float = 1.0
    """The model's probability of its least certain token."""


@dataclass(frozen=True)
class NBestEntry:
    """An entry of an n-best list."""

    words: tuple[Word, ...]
    score: float


def text_of(words: Iterable[Word]) -> str:
    """Join the words, with spaces where their script has them."""
    spaced = (word.text if word.is_joined else f" {word.text}" for word in words)
    return "".join(spaced).removeprefix(" ")


def confidence_of(words: Sequence[Word]) -> float:
    """Give the mean confidence of some words, or 0 if there are none."""
    return statistics.fmean(word.confidence for word in words) if words else 0.0


def from_tokens(tokens: Iterable[Word]) -> list[Word]:
    """Join timed tokens into words, which white space separates, or else a dictionary does."""
    characters = [replace(token, text=character) for token in tokens for character in token.text]
    words: list[Word] = []
    for is_space, group in itertools.groupby(characters, lambda timed: timed.text.isspace()):
        if not is_space:
            words += _words_of_run(list(group))
    return words


def _words_of_run(characters: Sequence[Word]) -> Iterator[Word]:
    first = 0
    for text in scripts.split_words("".join(character.text for character in characters)):
        own = characters[first : first + len(text)]
        confidence = min(character.confidence for character in own)
        yield Word(text, own[0].start, own[-1].end, is_joined=first > 0, confidence=confidence)
        first += len(text)
