"""The words of a long text as they are written, and the breaks between them."""

import enum
import re
import statistics
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from halfstep.data.text import english, scripts, tags
from halfstep.data.text.punctuation import SPOKEN_MARKS

_CLOSERS = r"[\s\"'\u2019\u201d»«)\]*_」』]*$"
_SENTENCE_END = re.compile(rf"[.!?…।؟。\uff01\uff1f]{_CLOSERS}")
_CLAUSE_END = re.compile(rf"[,;:،、\uff0c\uff1b\uff1a\u2013\u2014-]{_CLOSERS}")
_INITIAL = re.compile(r"(?:[^\W\d_]\.)+")
_DASH_BETWEEN_WORDS = re.compile(r"(?:(?<=\u2014)|(?<=--))(?=\w)")
_FULL_LINE_SHARE = 0.7
_MIN_PUNCTUATED_SHARE = 0.01


class Break(enum.IntEnum):
    """How strongly a text parts two words."""

    NONE = 0
    CLAUSE = 1
    SENTENCE = 2
    CUE = 3
    """The end of a subtitle."""


@dataclass(slots=True)
class WrittenWord:
    """A word with its case, and with the punctuation and the tags that stand beside it."""

    text: str
    bare: str
    """The part of ``text`` that is read aloud, still with the punctuation that touches it."""
    line: int
    """Where its file has it, from 1."""
    follows_space: bool = True
    break_after: Break = Break.NONE


def text_of(words: Iterable[WrittenWord]) -> str:
    """Join words as they were written, on one line."""
    return "".join(f" {word.text}" if word.follows_space else word.text for word in words).strip()


def of_transcript(lines: Sequence[str]) -> list[WrittenWord]:
    """Split a plain text. A line's end is a sentence's too, unless the text was only wrapped."""
    by_line = [_of_line(line, number) for number, line in enumerate(lines, 1)]
    words = [word for line in by_line for word in line]
    if not words:
        return []
    sentence_ends = [word for word in words if word.break_after == Break.SENTENCE]
    is_punctuated = len(sentence_ends) > _MIN_PUNCTUATED_SHARE * len(words)
    full_length = _FULL_LINE_SHARE * statistics.median(len(line) for line in lines if line.strip())
    for line, of_line, of_next in zip(lines, by_line, [*by_line[1:], []], strict=True):
        is_wrapped = is_punctuated and len(line) > full_length and bool(of_next)
        if of_line and not is_wrapped:
            of_line[-1].break_after = Break.SENTENCE
    return words


def of_cues(cues: Iterable[tuple[int, str]]) -> list[WrittenWord]:
    """Split subtitles, of which each is a line's number and a text."""
    words = []
    for number, text in cues:
        of_cue = _of_line(text, number)
        if of_cue:
            of_cue[-1].break_after = Break.CUE
        words += of_cue
    return words


def _of_line(line: str, number: int) -> list[WrittenWord]:
    """Split a line. What is not read aloud joins the word before it, or else the first word."""
    line = " ".join(line.split())
    without_tags = tags.blank_out(line)
    spans = []
    for run in re.finditer(r"\S+", without_tags):
        start = run.start()
        for part in _parts(run[0]):
            if any(map(_is_read_aloud, part)):
                spans.append((start, start + len(part)))
            start += len(part)

    words = []
    for index, (start, end) in enumerate(spans):
        is_last = index == len(spans) - 1
        first = start if index else 0
        text = line[first : None if is_last else spans[index + 1][0]].rstrip()
        word = WrittenWord(text, bare=line[start:end], line=number)
        word.follows_space = first == 0 or line[first - 1] == " "
        word.break_after = _break_after(text)
        words.append(word)
    return words


def _parts(run: str) -> list[str]:
    """Split a text without spaces into words, which add up to it."""
    return [word for part in _DASH_BETWEEN_WORDS.split(run) for word in scripts.split_words(part)]


def _is_read_aloud(character: str) -> bool:
    is_currency = unicodedata.category(character) == "Sc"
    return character.isalnum() or character in SPOKEN_MARKS or is_currency


def _break_after(text: str) -> Break:
    if text[-1].isalnum():
        return Break.NONE
    if _CLAUSE_END.search(text):
        return Break.CLAUSE
    lower = text.lower()
    if _INITIAL.fullmatch(text) or english.spell_abbreviations(lower) != lower:
        return Break.NONE
    return Break.SENTENCE if _SENTENCE_END.search(text) else Break.NONE
