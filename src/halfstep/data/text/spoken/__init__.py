"""Numbers, money, dates and times as they are said. ICU gives the words.

``reader.py`` finds what a text's digits stand for, ``english.py`` adds what English does in its own
way, and ``conventions.py`` has what ICU does not know of other languages.
"""

from typing import NamedTuple

from halfstep.data.text import languages
from halfstep.data.text.spoken.english import EnglishReader
from halfstep.data.text.spoken.numerals import has_digits
from halfstep.data.text.spoken.reader import Reader

__all__ = ["Spoken", "has_digits", "has_number_words", "spell_numbers"]


class Spoken(NamedTuple):
    """A text with words for its numbers."""

    text: str
    doubts: list[str]
    """How each thing was read that could also be read otherwise."""


def has_number_words(language: str | None) -> bool:
    """Tell whether the numbers of a language can be spelled out."""
    return languages.code(language) in languages.NAMES


def spell_numbers(text: str, language: str | None) -> Spoken:
    """Spell out a text's numbers. In a language without number words, they stay as they are."""
    if language is None or not has_number_words(language) or not has_digits(text):
        return Spoken(text, doubts=[])
    reader_class = EnglishReader if languages.code(language) == "en" else Reader
    reader = reader_class(language)
    return Spoken(reader.read(text), reader.doubts)
