"""Timed words as subtitles, in SubRip's and WebVTT's formats."""

import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from halfstep.data.text.scripts import display_width
from halfstep.decoding.words import Word, text_of

_CUE_WIDTH = 84
"""In two lines. A Chinese or Japanese character counts as two."""
_CUE_SECONDS = 7.0
_CUE_PAUSE_SECONDS = 0.8
_MIN_CUE_SECONDS = 0.02
_SENTENCE_ENDS = ".?!।؟。\uff01\uff1f"


def vtt(words: Sequence[Word]) -> str:
    """Give the content of a ``.vtt`` file."""
    blocks = ["WEBVTT\n\n"]
    for cue in cues(words):
        text = html.escape(_cue_text(cue), quote=False)
        blocks.append(f"{_cue_times(cue)}\n{text}\n\n")
    return "".join(blocks)


def srt(words: Sequence[Word]) -> str:
    """Give the content of a ``.srt`` file."""
    blocks = []
    for number, cue in enumerate(cues(words), 1):
        times = _cue_times(cue).replace(".", ",")
        text = _cue_text(cue).replace("-->", "->")  # which would read as a line of times
        blocks.append(f"{number}\n{times}\n{text}\n\n")
    return "".join(blocks)


def cues(words: Sequence[Word]) -> Iterator[list[Word]]:
    """Group words into subtitles."""
    cue: list[Word] = []
    for word in words:
        for part in _within_limits(word):
            if cue and _ends_before(cue, part):
                yield cue
                cue = []
            cue.append(part)
    if cue:
        yield cue


def _within_limits(word: Word) -> Iterator[Word]:
    """Cut a word that is wider than a line into parts, and end one that outlasts a subtitle."""
    part_length = len(word.text)
    if display_width(word.text) > _CUE_WIDTH / 2:
        part_length = math.ceil(
            len(word.text) / math.ceil(display_width(word.text) / _CUE_WIDTH * 4)
        )
    seconds_per_character = (word.end - word.start) / len(word.text)
    for first in range(0, len(word.text), part_length):
        text = word.text[first : first + part_length]
        start = word.start + first * seconds_per_character
        end = start + min(len(text) * seconds_per_character, _CUE_SECONDS)
        yield replace(word, text=text, start=start, end=end, is_joined=word.is_joined or first > 0)


def _ends_before(cue: list[Word], word: Word) -> bool:
    """End a subtitle at a pause, when it is full, or at a sentence's end unless it is short."""
    if word.start - cue[-1].end > _CUE_PAUSE_SECONDS:
        return True
    if word.end - cue[0].start > _CUE_SECONDS or _width([*cue, word]) > _CUE_WIDTH:
        return True
    return cue[-1].text[-1] in _SENTENCE_ENDS and _width(cue) > _CUE_WIDTH / 4


def _width(words: Sequence[Word]) -> int:
    return display_width(text_of(words))


def _cue_text(cue: list[Word]) -> str:
    """Return one line, or two of about equal width."""
    width = _width(cue)
    if width <= _CUE_WIDTH / 2 or len(cue) < 2:
        return text_of(cue)

    def imbalance(word_count: int) -> float:
        return abs(_width(cue[:word_count]) - width / 2)

    middle = min(range(1, len(cue)), key=imbalance)
    return f"{text_of(cue[:middle])}\n{text_of(cue[middle:])}"


def _cue_times(cue: list[Word]) -> str:
    start = cue[0].start
    end = max(cue[-1].end, start + _MIN_CUE_SECONDS)
    return f"{_timestamp(start)} --> {_timestamp(end)}"


def _timestamp(seconds: float) -> str:
    all_minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    hours, minutes = divmod(all_minutes, 60)
    return f"{hours:02d}:{minutes:02d}:{milliseconds / 1000:06.3f}"
