"""Money, measures, ranges, fractions and ordinals."""

import functools
import re
from decimal import Decimal

from halfstep.data.text import scripts
from halfstep.data.text.spoken import cldr, conventions, numerals
from halfstep.data.text.spoken.numbers import Numbers
from halfstep.data.text.spoken.numerals import FRACTION_SLASH, NUMERAL
from halfstep.data.text.spoken.rules import (
    ALONE,
    DASH,
    LAST,
    MINUS,
    WORD_END,
    Match,
    Rule,
    any_of,
    is_negative,
    text_before,
)
from halfstep.data.text.spoken.scales import Scales, is_also_a_word

_DENOMINATORS = (2, 3, 4, 5, 6, 8, 10, 16, 32, 64, 100)
"""With another, a slash is more likely part of a date or a name, as in 9/11 and 24/7."""
_MANY = 10**6
"""Gives a unit its plural, beside an amount that ICU is not asked to say."""
_HALF_DAY = r"(?i:[ap]m\b|[ap]\.m\.)"
_NUMERAL = rf"(?P<numeral>{NUMERAL})"
_UNIT = rf"(?P<unit>{any_of(conventions.UNITS)})"

_BEFORE_A_CURRENCY = r" ?(?:(?:de|di|[A-Z][\w.]+) |d['\u2019]){0,2}"
"""What may part an amount from its currency's name: "de dólares", "Hong Kong dollars"."""
_LONGEST_ABBREVIATION = 4
_scales_of = functools.cache(Scales)


class Amounts:
    """Says a language's amounts."""

    def __init__(self, numbers: Numbers) -> None:
        self.numbers = numbers
        self.words = numbers.words
        self._language = numbers.words.language
        self._scales = _scales_of(numbers.words)
        self._currencies = dict(conventions.CURRENCIES)
        for place in (self._language, *self.words.subtags):
            self._currencies |= conventions.LOCAL_CURRENCIES.get(place, {})
        self._currency = any_of(self._currencies)
        self._range_word = conventions.RANGES.get(self._language, ", ")

    def dash_rules(self) -> list[Rule]:
        """Find the dashes of ranges such as ``5 €-10 €``, before they are taken for a minus."""
        unit = rf" ?(?:{self._currency}|{_UNIT})|[{scripts.UNSPACED}]"
        second = rf"(?=(?:{self._currency})?\d)"
        word = r"(?P<word> ?[^\W\d]{1,9})"
        clock = r"\d\d?:\d\d"
        patterns = [
            rf"(?P<first>{NUMERAL}(?:{unit})){DASH}{second}",  # 5°-10°
            rf"(?P<first>{NUMERAL}{word}){DASH}(?={NUMERAL}(?P=word)|[$£€]\d)",  # 5k-10k
            rf"(?P<first>{ALONE}{clock})(?: ?{DASH} ?(?={clock})|{DASH}(?=\d))",  # 5:30-6
            rf"(?P<first>{ALONE}\d\d?){DASH}(?={clock}|\d\d? ?{_HALF_DAY})",  # 9-5pm
            rf"(?P<first>{NUMERAL}(?: ?{_HALF_DAY}|st|nd|rd)){DASH}(?=\d)",  # 3rd-4th
            rf"(?P<first>{NUMERAL}){DASH}(?=-\d)",  # -10--5
        ]
        return [(pattern, self._start_of_range) for pattern in patterns]

    def rules(self) -> list[Rule]:
        """List the rules, the most particular first."""
        sign = any_of(sign for sign in self._currencies if not sign.isalpha())
        first = rf"{ALONE}(?P<sign>{sign})?(?P<first>{NUMERAL})"
        second = rf"(?P<second_sign>{sign})?(?P<second>{NUMERAL}){LAST}"
        slash = rf"(?P<slash>[/{FRACTION_SLASH}])"
        fraction = rf"(?P<numerator>\d{{1,3}}){slash}(?P<denominator>[1-9]\d{{0,2}})"
        between_numbers = rf"(?P<mark>{DASH}|[ :/{FRACTION_SLASH}])(?=(?P<thousands>\d{{3}}\b)|\d)"
        endings = any_of(conventions.ORDINAL_ENDINGS.get(self._language, ()))
        return [
            (rf"{first}{DASH}{second}", self._range),
            *self._money_rules(),
            (rf"{MINUS}{ALONE}(?:(?P<whole>\d{{1,3}})[ -])?{fraction}{LAST}", self._fraction),
            (rf"({NUMERAL})(?:{between_numbers})?", self._first_of_several),
            (rf"{MINUS}{_NUMERAL} ?{_UNIT}{WORD_END}", self._measure),
            (rf"{MINUS}(?P<unit>[%\u066a])(?P<late_minus>-)?{_NUMERAL}", self._measure),  # Turkish
            (rf"{MINUS}{_NUMERAL}(?P<ending>(?i:{endings})){WORD_END}", self._ordinal),
        ]

    def _money_rules(self) -> list[Rule]:
        currency = rf"(?P<currency>{self._currency})"
        starts_word = r"(?!(?<=[A-Za-z])[A-Za-z])"  # BAUD is no AUD
        sign_first = rf"{MINUS}{starts_word}{currency}(?P<gap> ?)(?P<late_minus>-)?"
        myriads = f"[{conventions.MYRIADS}]"
        in_myriads = rf"(?P<scale>{myriads}+(?: ?\d+{myriads}+)*+(?:{NUMERAL})?)"
        scale = rf"(?P<scale>{self._scales.pattern})"
        return [
            (r"(?<![\d.,])(\d+)€(\d\d)(?!\d)", self._euros_and_cents),
            (rf"{sign_first}{_NUMERAL}{in_myriads}", self._money_as_written),
            (rf"{sign_first}{_NUMERAL}{scale}", self._money_after_sign),
            (rf"{MINUS}{_NUMERAL}{scale} ?{currency}{WORD_END}", self._money),
        ]

    def money(self, amount: Decimal, scale: int, currency: str) -> str | None:
        """Say ``amount`` times ``scale`` of a currency, which is given by its ISO code."""
        if not cldr.can_spell(amount * scale):
            return None
        return self.words.counted(amount * scale, f"currency/{currency}")

    def fraction(self, whole: int, numerator: int, denominator: int) -> str | None:
        """Say a fraction. Most languages get its decimal, since ICU has no words for fractions."""
        if not whole and self._language in conventions.FRACTIONS:
            return conventions.FRACTIONS[self._language].format(
                numerator=self.words.spell(numerator), denominator=self.words.spell(denominator)
            )
        number = whole + Decimal(numerator) / denominator
        return self.numbers.spell(number) if cldr.can_spell(number) else None

    def _start_of_range(self, match: Match) -> str:
        return match["first"] + self._range_word

    def _range(self, match: Match) -> str | None:
        """Turn ``$5-10`` into ``5 to $10``, so that "million" and the currency end the range."""
        first = numerals.value(match["first"], self.words.decimal_separator)
        second = numerals.value(match["second"], self.words.decimal_separator)
        if first is None or second is None or first >= second:
            return None
        has_other_sign = match["second_sign"] and match["sign"] != match["second_sign"]
        if has_other_sign or self._language not in conventions.RANGES:
            return None
        return f"{match['first']}{self._range_word}{match['sign'] or ''}{match['second']}"

    def _euros_and_cents(self, match: Match) -> str:
        """Turn ``5€50`` into ``5,50 €``."""
        return f"{match[1]}{self.words.decimal_separator}{match[2]} €"

    def _money_as_written(self, match: Match) -> str:
        """Only name the currency, as for ``¥1億2000万``. Later rules read the digits."""
        said = match["numeral"] + match["scale"]
        if not self._is_named_again(match):
            currency = f"currency/{self._currencies[match['currency']]}"
            said = self.words.with_unit(said, _MANY, currency)
        return self.numbers.negative(said) if is_negative(match) else said

    def _money_after_sign(self, match: Match) -> str | None:
        """Say ``€5``. In ``5 € 10 Leute``, the sign is left for the number before it."""
        before = text_before(match, 2).rstrip()
        return None if match["gap"] and before[-1:].isdigit() else self._money(match)

    def _money(self, match: Match) -> str:
        amount = self.numbers.value(match)
        scale = self._scales.value(match["scale"])
        currency = self._currencies[match["currency"]]
        if amount is None:
            return self._money_as_written(match)
        if self._is_named_again(match):
            return self._without_currency(match, amount, scale)
        said = self.money(amount, scale, currency)
        if said is None:
            return self._money_as_written(match)
        # In "1,5 bis 2,5 Mio. €", the first number shares a scale, which must stay a word.
        if scale > 1 and self._ends_a_range(match) and self.numbers.spell(amount) not in said:
            return self._money_as_written(match)
        may_be_a_word = match.end("scale") == match.end() and is_also_a_word(match["scale"])
        if may_be_a_word or self._scales.differs_from_english(match["scale"]):
            self.numbers.doubts.append(f"{match[0]} is read as {said}")
        return said

    def _is_named_again(self, match: Match) -> bool:
        """Tell whether the currency follows in words too, as in ``$5 million dollars``."""
        nouns = any_of(self.words.currency_nouns(self._currencies[match["currency"]]))
        name = re.compile(rf"{_BEFORE_A_CURRENCY}(?i:{nouns}){WORD_END}")
        return name.match(match.string, match.end()) is not None

    def _without_currency(self, match: Match, amount: Decimal, scale: int) -> str:
        """Say only the amount. A scale stays as it is written, unless it is abbreviated."""
        is_abbreviated = len(match["scale"].strip(" -")) <= _LONGEST_ABBREVIATION
        if is_abbreviated and scale > 1 and self.numbers.can_spell(amount * scale):
            return self.numbers.spell((amount * scale).normalize())
        return self.numbers.spell(amount) + match["scale"]

    def _ends_a_range(self, match: Match) -> bool:
        before = text_before(match, len(self._range_word) + 1)
        return before[:1].isdigit() and before[1:] == self._range_word

    def _fraction(self, match: Match) -> str | None:
        numerator = int(match["numerator"])
        denominator = int(match["denominator"])
        is_certain = match["slash"] == FRACTION_SLASH
        # Persian also writes its decimal separator as a slash.
        is_usual = denominator in _DENOMINATORS and self._language != "fa"
        if not ((is_certain or is_usual) and 0 < numerator < denominator):
            return None
        words = self.fraction(int(match["whole"] or 0), numerator, denominator)
        return self.numbers.negative(words) if words and match["minus"] else words

    def _first_of_several(self, match: Match) -> str | None:
        """Put a pause between numbers, or ``20 5`` would sound like 25."""
        if not match["mark"]:
            return None
        if match["mark"] != " " or match["thousands"]:
            self.numbers.doubt_parts(match)
        return f"{match[1]}, "

    def _measure(self, match: Match) -> str:
        number = self.numbers.value(match)
        unit = conventions.UNITS[match["unit"]]
        has_own_phrase = unit == "percent" and self._language in conventions.PERCENT
        if number is not None and cldr.can_spell(number) and not has_own_phrase:
            return self.words.counted(number, f"unit/{unit}")
        # Later rules read the digits.
        if has_own_phrase:
            said = conventions.PERCENT[self._language].format(match["numeral"])
        else:
            said = self.words.with_unit(match["numeral"], _MANY, f"unit/{unit}")
        return self.numbers.negative(said) if is_negative(match) else said

    def _ordinal(self, match: Match) -> str | None:
        number = self.numbers.value(match)
        if number is None or number != int(number):
            return None
        rules = conventions.ORDINAL_ENDINGS[self._language][match["ending"].casefold()]
        return self.words.spell(int(number), rules)
