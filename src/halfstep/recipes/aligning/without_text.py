"""Segments whose text a recogniser has written, less what it has made up."""

import re
from collections.abc import Iterable, Sequence

from halfstep.data.text import scripts, tags
from halfstep.decoding.alignment.outcome import LeftOut, NoMatch, Outcome, Segment
from halfstep.decoding.words import confidence_of, text_of
from halfstep.recipes.aligning.listener import Heard

_MAX_LETTERS_A_SECOND = 40
_MIN_LETTERS_A_SECOND = 3
"""Both are of sound, without its pauses. Speech has 10 to 25."""
_LETTERS_OF_A_SYLLABLE = 2.5
_MIN_LOOP_REPEATS = 3
_MIN_LOOP_WORDS = 8
"""People say "no, no, no" too."""
_MAX_LOOP_PERIOD = 20
_LOOP_IN_A_WORD = re.compile(r"([^\W\d]{1,4})\1{4}")
"""A CTC model writes "bobobobobo" for music, and is sure of it."""
_MIN_KEPT_SHARE = 0.1


def label(stretches: Iterable[Heard], min_confidence: float) -> Outcome:
    """Make a segment of each stretch whose text can be trusted, or raise ``NoMatch``."""
    outcome = Outcome()
    for heard in stretches:
        if not heard.words:
            continue
        confidence = confidence_of(heard.words)
        text = text_of(heard.words)
        cause = _doubt(text, heard.sound_seconds)
        if not cause and confidence < min_confidence:
            cause = f"the model is unsure ({confidence:.2f})"
        if cause:
            outcome.left_out.append(LeftOut(cause, heard.start, heard.end, text))
        else:
            segment = Segment(heard.start, heard.end, text, confidence, tuple(heard.words))
            outcome.segments.append(segment)

    if not outcome.segments and not outcome.left_out:
        raise NoMatch("the model hears no speech in it")
    if len(outcome.segments) <= _MIN_KEPT_SHARE * len(outcome.left_out):
        raise NoMatch(
            "the model writes next to nothing that it is sure of. Give --model one that knows "
            "this language, or lower --min-confidence"
        )
    return outcome


def _doubt(text: str, sound_seconds: float) -> str | None:
    """Say why a text cannot be what was said in so much sound."""
    spoken = tags.remove(text).strip()
    is_description = spoken[:1] in ("(", "*", "♪") and spoken[-1] in ")*♪"  # as "(music)" is
    words = ["".join(filter(str.isalnum, word)) for word in scripts.tokens(spoken.lower())]
    letters = sum(_letters(character) for word in words for character in word)
    if is_description or not letters:
        return "the model describes a sound"
    if _has_loop(words) or any(map(_LOOP_IN_A_WORD.search, words)):
        return "the model repeats itself"
    if letters > _MAX_LETTERS_A_SECOND * sound_seconds:
        return "the model writes more than can be said in the time"
    if letters < _MIN_LETTERS_A_SECOND * sound_seconds:
        return "the model writes too little for so much sound"
    return None


def _letters(character: str) -> float:
    """Count a digit, or a character that stands for a syllable, as several letters."""
    is_wide = scripts.display_width(character) > 1
    return _LETTERS_OF_A_SYLLABLE if is_wide or character.isdigit() else 1


def _has_loop(words: Sequence[str]) -> bool:
    """Tell whether some words follow themselves again and again."""
    for period in range(1, _MAX_LOOP_PERIOD + 1):
        needed = max(_MIN_LOOP_REPEATS * period, _MIN_LOOP_WORDS)
        length = period
        for word, earlier in zip(words[period:], words, strict=False):
            length = length + 1 if word == earlier else period
            if length >= needed:
                return True
    return False
