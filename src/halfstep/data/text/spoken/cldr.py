"""A language's words for numbers, currencies, units and months, from ICU and its data, CLDR."""

import datetime
import functools
import re
from decimal import Decimal
from typing import Any

from halfstep.data.text import languages
from halfstep.data.text.icu import icu

Number = int | Decimal

_MAX_WHOLE_DIGITS = 12
_MAX_DECIMALS = 6
_MAX_DIGITS = 15
"""Beyond these, some languages' rules give digits, round, or never return."""

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u061c"))
_SCRIPT_OR_REGION = re.compile(r"[a-z]{4}|[a-z]{2}|\d{3}", re.IGNORECASE)
_NUMERAL = re.compile(r"\d+(?:[.,]\d+)?")
_BESIDE_A_NAME = re.compile(r"^₺| \(.*\)$")  # what ICU writes with a currency, but nobody says
_ALL_DECIMALS = "." + "#" * _MAX_DECIMALS
# The default rules of these languages give a number as it is written, not as it is said.
_CARDINAL_RULES = {"zh": "cardinal", "ko": "cardinal-sinokorean"}
_SAID_IN_CHINESE_SCRIPT = str.maketrans("・\u3007", "点零")
_SAY_DECIMALS_AS_FRACTIONS = {
    "kk": " үтір ",
    "ky": " үтүр ",
    "lt": " kablelis ",
    "pl": " przecinek ",
    "ru": " запятая ",
}
"""With each language's word for the decimal comma."""
_HALF = Decimal("0.5")
_SCALES = (3, 4, 5, 6, 7, 8, 9, 12)  # powers of ten; Chinese and Hindi name others than English
_COUNTS_OF_EACH_PLURAL = (1, 2, 5, Decimal("1.5"))
_LONGEST_PARTICLE = 3  # as in "dollar des États-Unis"


class NumberWords:
    """ICU's formats for one locale, such as ``de`` or ``es-MX``.

    Attributes:
        language: A key of ``languages.NAMES``.
        subtags: The locale's script and region, in capitals, as far as it names them.
    """

    def __init__(self, locale: str) -> None:
        self.language = languages.code(locale) or ""
        _, *subtags = re.split("[-_]", locale)
        self.subtags = [tag.upper() for tag in subtags if _SCRIPT_OR_REGION.fullmatch(tag)]
        self._locale = "_".join([self.language, *self.subtags]) + "@calendar=gregorian;numbers=latn"
        self._formats: dict[str, Any] = {}

    def spell(self, number: Number, rules: str | None = None) -> str:
        """Spell a number out. A language that lacks the ``rules`` takes its usual ones.

        ``rules`` is the end of a CLDR rule set's name: ``ordinal``, ``numbering-year`` and so on.
        """
        if self.language in _SAY_DECIMALS_AS_FRACTIONS and not -2 < number < 2 and number % 1:
            return self._spell_with_fraction(Decimal(number))
        return self._spell(number, rules or _CARDINAL_RULES.get(self.language))

    def _spell_with_fraction(self, number: Decimal) -> str:
        """Say the decimals as they are said after 1, where a double holds them exactly enough.

        The rules subtract the whole part in doubles, and would say 44220.889 in billionths.
        """

        def decimals_of(fraction: Decimal) -> str:
            _one, _point, decimals = self._spell(1 + fraction, None).split(" ", 2)
            return decimals

        with_half = self._spell(int(number) + _HALF.copy_sign(number), None)
        return with_half.removesuffix(decimals_of(_HALF)) + decimals_of(abs(number) % 1)

    def _spell(self, number: Number, rules: str | None) -> str:
        words = self._format(f"spellout,%spellout-{rules}" if rules else "spellout", number)
        return words.translate(_SAID_IN_CHINESE_SCRIPT)

    def counted(self, number: Number, unit: str) -> str:
        """Spell a number with its unit, such as ``currency/EUR`` or ``unit/kilometer``."""
        # Before a noun, German says "ein" for "eins", and Spanish "un" for "uno".
        has_gender = number == int(number) and self.language not in _CARDINAL_RULES
        words = self.spell(number, "cardinal-masculine" if has_gender else None)
        return self.with_unit(words, number, unit)

    def with_unit(self, words: str, number: Number, unit: str) -> str:
        """Put a unit beside an amount's words, in the form that it has with ``number``."""
        skeleton = f"{unit} unit-width-full-name group-off {_ALL_DECIMALS}"
        phrase = self._format(f"number, ::{skeleton}", Decimal(number).copy_abs())
        phrase = _BESIDE_A_NAME.sub("", phrase)
        if not _NUMERAL.search(phrase):  # Arabic and Hebrew have forms that mean one and two
            return phrase if number > 0 else f"{words} {phrase}"
        return _NUMERAL.sub(lambda _: words, phrase, count=1)

    def currency_nouns(self, currency: str) -> set[str]:
        """Give the words that name a currency by themselves, such as "pounds" but not "British"."""
        nouns = set()
        for count in _COUNTS_OF_EACH_PLURAL:
            name = self.with_unit("", count, f"currency/{currency}")
            *others, last = re.split("[ -]", name.strip())
            nouns.add(last)
            nouns.update(
                word for word in others if word.islower() and len(word) > _LONGEST_PARTICLE
            )
        return nouns

    def long_date(self, date: datetime.date) -> str:
        """Write a date with its month's name, as in ``5. März 2024``."""
        return self._format("date, long", _noon(date))

    @functools.cached_property
    def months(self) -> list[str]:
        """The months' names, as they are written in a date."""
        dates = [datetime.date(2000, month, 15) for month in range(1, 13)]
        return [self._format("date, MMMM", _noon(date)) for date in dates]

    @functools.cached_property
    def puts_month_first(self) -> bool:
        """Whether ``3/4/2020`` is in March."""
        written = self._format("date, ::yMd", _noon(datetime.date(2000, 11, 22)))
        return written.startswith("11")

    @functools.cached_property
    def decimal_separator(self) -> str:
        """A point or a comma."""
        return self._format("number", Decimal("1.5"))[1]

    @functools.cached_property
    def groups_with_points(self) -> bool:
        """Whether a million is written ``1.000.000``."""
        return "." in self._format("number", 10**6)

    @functools.cached_property
    def point(self) -> str:
        """What is said before decimals that are read one by one, with the spaces around it."""
        if self.language in _SAY_DECIMALS_AS_FRACTIONS:
            return _SAY_DECIMALS_AS_FRACTIONS[self.language]
        said = self.spell(Decimal("7.5"))
        return said.removeprefix(self.spell(7)).removesuffix(self.spell(5))

    @functools.cached_property
    def scales(self) -> dict[str, int]:
        """The value of each word such as "million", and of its abbreviation, in lower case."""
        scales: dict[str, int] = {}
        for style in ("compact-long", "compact-short"):
            for power in _SCALES:
                for count in _COUNTS_OF_EACH_PLURAL:
                    written = self._format(f"number, ::{style} .#", count * 10**power)
                    numerals = [digits.replace(",", ".") for digits in _NUMERAL.findall(written)]
                    word = _NUMERAL.sub("", written).strip().lower()
                    if word and numerals == [str(count)]:
                        scales.setdefault(word, 10**power)
        return scales

    def _format(self, style: str, value: Number | datetime.datetime) -> str:
        if style not in self._formats:
            pattern = f"{{value, {style}}}"
            self._formats[style] = icu("messageformat").MessageFormat(pattern, self._locale)
        written = self._formats[style].format({"value": value})
        return " ".join(written.translate(_INVISIBLE).split())


def can_spell(number: Decimal) -> bool:
    """Tell whether every language's rules give this number exactly."""
    whole, _, decimals = f"{number.copy_abs():f}".partition(".")
    decimals = decimals.rstrip("0")
    if len(whole) > _MAX_WHOLE_DIGITS or len(decimals) > _MAX_DECIMALS:
        return False
    return len(whole) + len(decimals) <= _MAX_DIGITS


@functools.cache
def number_words(locale: str) -> NumberWords:
    """Give a locale's formats, which are parsed once."""
    return NumberWords(locale)


def _noon(date: datetime.date) -> datetime.datetime:
    """Far from midnight, where a historic time zone could move the date."""
    return datetime.datetime.combine(date, datetime.time(12))
