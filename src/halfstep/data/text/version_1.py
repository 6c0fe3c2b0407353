"""Version 1 of the text rules, which the models that were trained with it keep. Never change it."""

import re
import unicodedata

from halfstep.data.text import english
from halfstep.data.text.spoken.cldr import number_words

_KEPT_INSIDE_WORDS = "'-"
_KEPT_BETWEEN_DIGITS = ".,:/"
_JOINERS = "\u200c\u200d"
_SPOKEN_MARKS = "%&@#"

_CURRENCIES = {"$": ("dollar", "cent"), "£": ("pound", "penny"), "€": ("euro", "cent")}
_MONEY = re.compile(r"(?P<sign>[$£€])(?=\.?[0-9])(?P<whole>[0-9]+)?(?:\.(?P<cents>[0-9]+))?")
_MAX_DIGITS = 15
# The space after "million" or "thousand", unless only tens and ones follow.
_BEFORE_LARGE_GROUP = re.compile(r"(?:(?<=illion)|(?<=thousand)) (?=.*(?:hundred|thousand|illion))")
_BEFORE_TENS = re.compile(r"(?:(?<=hundred)|(?<=illion)|(?<=thousand)) (?!thousand|\w+illion)")


def normalise(text: str, case: str) -> str:
    """Return text in one case and single spaces, with punctuation only inside words and numbers."""
    text = unicodedata.normalize("NFC", text).replace("\u2019", "'").replace("\u2581", " ")
    text = text.upper() if case == "upper" else text.lower()
    if not text.replace(" ", "").isalnum():
        text = "".join(map(_normalise_character, f" {text}", text, f"{text[1:]} "))
    return " ".join(text.split())


def _normalise_character(before: str, character: str, after: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf":  # invisible
        return character if character in _JOINERS else ""
    is_punctuation_or_control = category[0] in "PC"
    if not is_punctuation_or_control or character in _SPOKEN_MARKS:
        return character
    in_word = character in _KEPT_INSIDE_WORDS and before.isalnum() and after.isalnum()
    in_number = character in _KEPT_BETWEEN_DIGITS and before.isdigit() and after.isdigit()
    return character if in_word or in_number else " "


def clean_for_voice(text: str, language: str) -> str:
    """Return a synthesizer's transcript in lower case, and if it is English, spelled out."""
    if not re.fullmatch(r"en(glish|[-_].*)?", language.lower()):
        return text.lower()
    return english.spell_abbreviations(_spell_numbers(english.in_ascii(text)))


def _spell_numbers(text: str) -> str:
    text = re.sub(r"(?<=[0-9]),(?=[0-9]{3}\b)", "", text)  # thousands separators
    text = _MONEY.sub(_money, text)
    text = re.sub(r"(?<=[0-9])\.(?=[0-9])", " point ", text)
    text = re.sub(r"(?<=[0-9]) ?%", " percent", text)
    text = re.sub(rf"\b([0-9]{{1,{_MAX_DIGITS}}})(?:st|nd|rd|th)\b", _ordinal, text)
    text = re.sub(r"(?<=[a-z])(?=[0-9])|(?<=[0-9])(?=[a-z])(?!s\b)", " ", text)
    return re.sub(r"[0-9]+", lambda match: _cardinal(match[0]), text)


def _cardinal(digits: str) -> str:
    if len(digits) > _MAX_DIGITS:
        return " ".join(map(_cardinal, digits))
    number = int(digits)
    to_words = number_words("en").spell
    if not 1000 < number < 3000 or 2000 <= number < 2010:
        return _BEFORE_LARGE_GROUP.sub(", ", to_words(number))
    century, year = divmod(number, 100)
    if year == 0:
        return f"{to_words(century)} hundred"
    if year < 10:
        return f"{to_words(century)} oh {to_words(year)}"
    return f"{to_words(century)} {to_words(year)}"


def _ordinal(match: re.Match[str]) -> str:
    words = number_words("en").spell(int(match[1]), "ordinal")
    return _BEFORE_TENS.sub(" and ", _BEFORE_LARGE_GROUP.sub(", ", words))


def _money(match: re.Match[str]) -> str:
    unit, subunit = _CURRENCIES[match["sign"]]
    amounts = [_amount(match["whole"], unit), _amount(match["cents"], subunit)]
    return ", ".join(amount for amount in amounts if amount) or f"zero {unit}s"


def _amount(digits: str | None, unit: str) -> str:
    count = int(digits[:_MAX_DIGITS]) if digits else 0
    if count == 0:
        return ""
    if count == 1:
        return f"{digits} {unit}"
    plural = "pence" if unit == "penny" else f"{unit}s"
    return f"{digits} {plural}"
