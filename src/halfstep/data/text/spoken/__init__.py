"""Numbers, money, dates and times as they are said. ICU gives the words.

``dates.py``, ``amounts.py`` and ``numbers.py`` find what a text's digits stand for, in that order.
``english.py`` adds what English does in its own way, and ``conventions.py`` has what ICU does not
know of other languages.
"""

import re
from typing import NamedTuple

from halfstep.data.text import languages, scripts
from halfstep.data.text.spoken import english, numerals
from halfstep.data.text.spoken.amounts import Amounts
from halfstep.data.text.spoken.dates import Dates
from halfstep.data.text.spoken.numbers import Numbers
from halfstep.data.text.spoken.numerals import has_digits
from halfstep.data.text.spoken.rules import apply_rule

__all__ = ["Spoken", "has_digits", "has_number_words", "spell_numbers"]

_SYLLABLE_WITH_TONE = re.compile(r"[aeiouvü](?::|ng|[kmnprt])?[1-6]")
_DIGIT_THAT_IS_NO_TONE = re.compile(r"(?<![a-zü:#])\d")  # #1 marks a pause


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
    if languages.code(language) in ("zh", "yue") and _is_pinyin(text):
        return Spoken(text, doubts=[])
    is_english = languages.code(language) == "en"
    numbers = english.EnglishNumbers(language) if is_english else Numbers(language)
    dates = english.EnglishDates(numbers) if is_english else Dates(numbers)
    amounts = english.EnglishAmounts(numbers) if is_english else Amounts(numbers)
    rules = [
        *amounts.dash_rules(),
        *dates.rules(),
        *numbers.telephone_rules(),
        *amounts.rules(),
        *numbers.rules(),
    ]
    text = numerals.in_ascii(text, numbers.words.decimal_separator)
    for rule in rules:
        text = apply_rule(rule, text)
    return Spoken(text, list(dict.fromkeys(numbers.doubts)))


def _is_pinyin(text: str) -> bool:
    """Tell whether Chinese is in pinyin or Jyutping, with digits for its tones."""
    if scripts.has_unspaced(text) or _DIGIT_THAT_IS_NO_TONE.search(text.lower()):
        return False
    return _SYLLABLE_WITH_TONE.search(text) is not None
