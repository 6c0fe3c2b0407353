"""English as it is read aloud: in ASCII, with numbers and abbreviations spelled out."""

import functools
import re
import unicodedata
from typing import Any

_PAIRS = (
    "mrs=misess mr=mister dr=doctor st=saint co=company jr=junior maj=major gen=general "
    "drs=doctors rev=reverend lt=lieutenant hon=honorable sgt=sergeant capt=captain esq=esquire "
    "ltd=limited col=colonel ft=fort"
)
_ABBREVIATIONS = dict(pair.split("=") for pair in _PAIRS.split())
_MONEY = {"$": ("dollar", "cent"), "£": ("pound", "penny"), "€": ("euro", "cent")}
_PLAIN = {
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("“”„«»", '"'),
    **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
    **dict(zip("—ßæœøđðþł", ["--", "ss", "ae", "oe", "o", "d", "d", "th", "l"], strict=True)),
}
_MOST_DIGITS = 15


@functools.cache
def _inflect() -> Any:
    import inflect  # which takes a second

    return inflect.engine()


def _cardinal(digits: str) -> str:
    if len(digits) > _MOST_DIGITS:
        return " ".join(map(_cardinal, digits))
    number = int(digits)
    if 1000 < number < 3000 and not 2000 <= number < 2010:  # most likely a year
        century, rest = (_inflect().number_to_words(part) for part in divmod(number, 100))
        if number % 100 == 0:
            return f"{century} hundred"
        return f"{century} oh {rest}" if number % 100 < 10 else f"{century} {rest}"
    return str(_inflect().number_to_words(number, andword=""))


def _money(found: re.Match[str]) -> str:
    def amount(digits: str | None, unit: str) -> str:
        count = int((digits or "0")[:_MOST_DIGITS])
        plural = "pence" if unit == "penny" else f"{unit}s"
        return f"{digits} {unit if count == 1 else plural}" if count else ""

    units = _MONEY[found[1]]
    return ", ".join(filter(None, map(amount, found.groups()[1:], units))) or f"zero {units[0]}s"


def _ordinal(found: re.Match[str]) -> str:
    return str(_inflect().number_to_words(_inflect().ordinal(int(found[1]))))


def clean(text: str) -> str:
    text = unicodedata.normalize("NFKD", text).lower().translate(str.maketrans(_PLAIN))
    text = re.sub("[\u0300-\u036f]", "", text)
    text = re.sub(r"(?<=[0-9]),(?=[0-9]{3}\b)", "", text)
    text = re.sub(r"([$£€])(?=\.?[0-9])([0-9]+)?(?:\.([0-9]+))?", _money, text)
    text = re.sub(r"(?<=[0-9])\.(?=[0-9])", " point ", text)
    text = re.sub(r"(?<=[0-9]) ?%", " percent", text).replace("&", " and ")
    text = re.sub(rf"\b([0-9]{{1,{_MOST_DIGITS}}})(?:st|nd|rd|th)\b", _ordinal, text)
    text = re.sub(r"(?<=[a-z])(?=[0-9])|(?<=[0-9])(?=[a-z])(?!s\b)", " ", text)
    text = re.sub(r"[0-9]+", lambda found: _cardinal(found[0]), text)
    names = "|".join(_ABBREVIATIONS)
    return re.sub(rf"\b({names})\.", lambda found: _ABBREVIATIONS[found[1]], text)
