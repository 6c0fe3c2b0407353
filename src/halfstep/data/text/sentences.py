"""Splitting a text into parts that are short enough for a synthesizer."""

import math
import re
from collections.abc import Callable, Iterator, Sequence

from halfstep.data.text import scripts

_SENTENCE_END = re.compile(r"(?<=[.!?।؟])[\"')]*\s+|(?<=[。\uff01\uff1f])")
_CLAUSE_END = re.compile(r"(?<=[,;:،] )|(?<=[、\uff0c])")
_WORD = re.compile(r"(?:\{[^{}]*\}|\S)++ ?")  # the spaces between phones in braces part no words

Splitter = Callable[[str], list[str]]
"""Gives the parts of a text. They keep their spaces, and so add up to it."""


def sentences(cleaned: str, max_characters: int) -> Iterator[str]:
    """Yield the sentences of a text in single spaces, and those that are too long in even parts."""
    splitters = (_CLAUSE_END.split, _WORD.findall, scripts.split_words)
    for sentence in _SENTENCE_END.split(cleaned):
        if sentence:
            yield from _shorten(sentence, max_characters, splitters)


def _shorten(text: str, max_characters: int, splitters: Sequence[Splitter]) -> Iterator[str]:
    """Split with the first splitter, what is still too long with the next, and last anywhere."""
    if len(text) <= max_characters:
        yield text
        return
    if not splitters:
        for start in range(0, len(text), max_characters):
            yield text[start : start + max_characters]
        return
    even_length = len(text) / math.ceil(len(text) / max_characters)
    parts: list[str] = []
    for fragment in splitters[0](text):
        is_short = bool(parts) and len(parts[-1].rstrip()) < even_length
        if is_short and len(parts[-1]) + len(fragment.rstrip()) <= max_characters:
            parts[-1] += fragment
        elif fragment:
            parts.append(fragment)
    for part in parts:
        yield from _shorten(part.rstrip(), max_characters, splitters[1:])
