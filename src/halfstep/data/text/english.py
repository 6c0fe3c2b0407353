"""English as it is read aloud: in ASCII, with numbers and abbreviations spelled out."""

import functools
import re
import unicodedata
from typing import Any

_ABBREVIATIONS = {
    "mrs": "misess",
    "mr": "mister",
    "dr": "doctor",
    "st": "saint",
    "co": "company",
    "jr": "junior",
    "maj": "major",
    "gen": "general",
    "drs": "doctors",
    "rev": "reverend",
    "lt": "lieutenant",
    "hon": "honorable",
    "sgt": "sergeant",
    "capt": "captain",
    "esq": "esquire",
    "ltd": "limited",
    "col": "colonel",
    "ft": "fort",
}
_ABBREVIATION = re.compile(rf"\b({'|'.join(_ABBREVIATIONS)})\.")
_CURRENCIES = {"$": ("dollar", "cent"), "£": ("pound", "penny"), "€": ("euro", "cent")}
_MONEY = re.compile(r"(?P<sign>[$£€])(?=\.?[0-9])(?P<whole>[0-9]+)?(?:\.(?P<cents>[0-9]+))?")
_TO_ASCII = str.maketrans(
    {
        **dict.fromkeys("\u2018\u2019", "'"),
        **dict.fromkeys("“”„«»", '"'),
        **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
        **dict.fromkeys("đð", "d"),
        "—": "--",
        "ß": "ss",
        "æ": "ae",
        "œ": "oe",
        "ø": "o",
        "þ": "th",
        "ł": "l",
    }
)
_MAX_DIGITS = 15
"""A longer number is read digit by digit."""


def clean(text: str) -> str:
    """Return ``text`` in lower case and without accents, with its numbers spelled out."""
    text = unicodedata.normalize("NFKD", text).lower().translate(_TO_ASCII)
    text = re.sub("[\u0300-\u036f]", "", text)  # the accents that NFKD split off
    text = _spell_numbers(text).replace("&", " and ")
    return _ABBREVIATION.sub(lambda match: _ABBREVIATIONS[match[1]], text)


def _spell_numbers(text: str) -> str:
    text = re.sub(r"(?<=[0-9]),(?=[0-9]{3}\b)", "", text)  # thousands separators
    text = _MONEY.sub(_money, text)
    text = re.sub(r"(?<=[0-9])\.(?=[0-9])", " point ", text)
    text = re.sub(r"(?<=[0-9]) ?%", " percent", text)
    text = re.sub(rf"\b([0-9]{{1,{_MAX_DIGITS}}})(?:st|nd|rd|th)\b", _ordinal, text)
    # Part digits from letters, as in "mp3", but not in a plural such as "1960s".
    text = re.sub(r"(?<=[a-z])(?=[0-9])|(?<=[0-9])(?=[a-z])(?!s\b)", " ", text)
    return re.sub(r"[0-9]+", lambda match: _cardinal(match[0]), text)


@functools.cache
def _inflect() -> Any:
    import inflect  # which takes a second

    return inflect.engine()


def _cardinal(digits: str) -> str:
    if len(digits) > _MAX_DIGITS:
        return " ".join(map(_cardinal, digits))
    number = int(digits)
    if 1000 < number < 3000 and not 2000 <= number < 2010:  # most likely a year
        return _year(number)
    return str(_inflect().number_to_words(number, andword=""))


def _year(number: int) -> str:
    century, year = divmod(number, 100)
    to_words = _inflect().number_to_words
    if year == 0:
        return f"{to_words(century)} hundred"
    if year < 10:
        return f"{to_words(century)} oh {to_words(year)}"
    return f"{to_words(century)} {to_words(year)}"


def _ordinal(match: re.Match[str]) -> str:
    return str(_inflect().number_to_words(_inflect().ordinal(int(match[1]))))


def _money(match: re.Match[str]) -> str:
    """Turn ``$1.50`` into ``1 dollar, 50 cents``."""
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
