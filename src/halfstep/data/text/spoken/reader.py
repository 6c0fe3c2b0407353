"""Finding what a text's digits stand for, in any language, and putting words in their place."""

import datetime
import re
from collections.abc import Callable, Iterable
from decimal import Decimal

from halfstep.data.text import scripts
from halfstep.data.text.spoken import cldr, conventions, numerals
from halfstep.data.text.spoken.numerals import FRACTION_SLASH, NUMERAL

Match = re.Match[str]
Rule = tuple[str, Callable[[Match], str | None]]
"""A pattern, and what gives the words for a match. ``None`` leaves it to the later rules."""

WORD_END = rf"(?![^\W{scripts.UNSPACED}])"
WORD_START = rf"(?<![^\W{scripts.UNSPACED}])"
ALONE = r"(?<!\d)(?<!\d[.,:/-])"
"""Not after a digit, nor after a mark that follows one."""
LAST = r"(?![.,:/-]?\d)"
MINUS = rf"(?P<minus>{WORD_START}(?<![-).,%])[-\u2013])?"
DASH = "[-\u2013~]"

_GROUPED_IN_ENGLISH = re.compile(r"[1-9]\d{0,2},\d{3}")
_FIRST_GREGORIAN_YEAR = 1583  # ICU gives earlier dates in the Julian calendar
_MONTHS_IN_A_YEAR = 12
_DENOMINATORS = (2, 3, 4, 5, 6, 8, 10, 16, 32, 64, 100)
"""With another, a slash is more likely part of a date or a name, as in 9/11 and 24/7."""
_SHORT_SCALES = {"k": 10**3, "m": 10**6, "mn": 10**6, "bn": 10**9}


def any_of(words: Iterable[str]) -> str:
    """Make a pattern that matches any of the words, the longest first."""
    return "|".join(re.escape(word) for word in sorted(words, key=len, reverse=True))


class Reader:
    """Reads the numbers of a text aloud. It never drops a digit, and notes where it has to guess.

    Attributes:
        words: The language's.
        doubts: How each thing was read that could also be read otherwise.
    """

    def __init__(self, locale: str) -> None:
        self.words = cldr.number_words(locale)
        self.doubts: list[str] = []
        self._language = self.words.language
        self._currencies = dict(conventions.CURRENCIES)
        for place in (self._language, *self.words.subtags):
            self._currencies |= conventions.LOCAL_CURRENCIES.get(place, {})

    def read(self, text: str) -> str:
        """Give the text with words for its numbers."""
        text = numerals.in_ascii(text, self.words.decimal_separator)
        for pattern, say in self.rules():
            text = _substitute(pattern, say, text)
        return text

    def rules(self) -> list[Rule]:
        """List the rules, the most particular first."""
        return [*self.date_rules(), *self.time_rules(), *self.amount_rules()]

    def date_rules(self) -> list[Rule]:
        """A date in digits first gets its month's name, and is then read as those are."""
        months = any_of(month for month in self.words.months if not numerals.has_digits(month))
        rules: list[Rule] = [
            (rf"{ALONE}(\d{{4}})([./-])(\d\d?)\2(\d\d?){LAST}", self._date_with_year_first),
            (rf"{ALONE}(\d\d?)([./-])(\d\d?)\2(\d{{4}}){LAST}", self._date_with_year_last),
        ]
        if self._language in ("zh", "yue"):
            rules.append((rf"{ALONE}\d{{4}}(?=年)", lambda match: self.year(int(match[0]))))
        articles = any_of(conventions.ORDINALS_AFTER.get(self._language, ()))
        if articles:
            rules.append((rf"\b((?i:{articles})) (\d{{1,3}})\.(?= \w)", self._article_and_ordinal))
        if months and self._language != "en":
            rules.append((rf"{ALONE}([0-3]?\d)\.?(?= (?i:{months})\b)", self._day))
            rules.append((rf"\b((?i:{months})) ([12]\d{{3}}){LAST}", self._year_of_month))
        return rules

    def time_rules(self) -> list[Rule]:
        """``10:05``, and ``10.05 Uhr`` and ``10h05``, which only their words make times."""
        hour = r"(?<![\d.,:])(?P<hour>[01]?\d|2[0-4])"
        minute = r"(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?(?![.,:]?\d)"
        rules: list[Rule] = [
            (rf"{hour}[:.]{minute} ?(?:Uhr|uur)\b", self._time),
            (rf"{hour}:{minute}", self._time),
        ]
        if self._language in ("fr", "pt"):
            rules.append((rf"{hour} ?h ?{minute}", self._time))
        return rules

    def amount_rules(self) -> list[Rule]:
        """Money, measures, ordinals, fractions, and last any other number."""
        starts_word = r"(?!(?<=[A-Za-z])[A-Za-z])"  # BAUD is no AUD
        currency = rf"(?P<currency>{any_of(self._currencies)})"
        numeral = rf"(?P<numeral>{NUMERAL})"
        scale = rf"(?:[ -]?(?P<scale>(?i:{any_of(self.scales())})))?"
        last_scale = rf"(?:[ -]?(?P<scale>(?i:{any_of(self.scales())})){WORD_END})?"
        after_sign = rf"(?P<gap> ?)(?P<late_minus>-)?{numeral}{last_scale}"
        slash = rf"(?P<slash>[/{FRACTION_SLASH}])"
        fraction = rf"(?P<numerator>\d{{1,3}}){slash}(?P<denominator>[1-9]\d{{0,2}})"
        between_numbers = rf"(?:{DASH}|[:/{FRACTION_SLASH}]| (?=\d{{3}}\b))(?=\d)"
        endings = any_of(conventions.ORDINAL_ENDINGS.get(self._language, ())) or "(?!)"
        return [
            (r"(?<![\d.,])(\d+)€(\d\d)(?!\d)", self._euros_and_cents),
            (rf"{MINUS}{starts_word}{currency}{after_sign}", self._money_after_sign),
            (rf"{MINUS}{numeral}{scale} ?{currency}{WORD_END}", self._money),
            (rf"{MINUS}{ALONE}(?:(?P<whole>\d{{1,3}}) )?{fraction}{LAST}", self._fraction),
            (rf"({NUMERAL})({between_numbers})?", self._first_of_several),
            (rf"{MINUS}{numeral} ?(?P<unit>{any_of(conventions.UNITS)}){WORD_END}", self._measure),
            (rf"{MINUS}(?P<unit>[%\u066a]){numeral}", self._measure),  # as in Turkish
            (rf"{numeral}(?P<ending>(?i:{endings})){WORD_END}", self._ordinal),
            (rf"{MINUS}{numeral}", self._number),
        ]

    def scales(self) -> dict[str, int]:
        """Give the value of each word that may follow an amount of money, such as "million"."""
        words = self.words.scales.items()
        # A letter means different things: Turkish's B is a thousand.
        named = {word: value for word, value in words if len(word) > 1 or not word.isascii()}
        without_stops = {word.rstrip("."): value for word, value in named.items()}
        return _SHORT_SCALES | without_stops | named

    def number(self, number: Decimal) -> str:
        """Say a number that passes ``can_spell``."""
        return self.words.spell(number)

    def can_spell(self, number: Decimal) -> bool:
        """Tell whether ``number`` says all of it."""
        return cldr.can_spell(number)

    def year(self, year: int) -> str:
        """Say a year."""
        return self.words.spell(year, "numbering-year")

    def digits(self, digits: str) -> str:
        """Say digits one by one."""
        gap = "" if scripts.has_unspaced(self.words.spell(1)) else " "
        return gap.join(self.words.spell(int(digit)) for digit in digits)

    def money(self, amount: Decimal, scale: int, currency: str) -> str | None:
        """Say ``amount`` times ``scale`` of a currency, which is given by its ISO code."""
        if not cldr.can_spell(amount * scale):
            return None
        return self.words.counted(amount * scale, f"currency/{currency}")

    def time(self, hour: int, minute: int) -> str:
        """Say a time of day."""
        if self._language not in conventions.TIMES:
            minutes = self.digits(f"{minute:02}") if minute < 10 else self.words.spell(minute)
            return f"{self.words.spell(hour)} {minutes}"
        on_the_hour, with_minutes = conventions.TIMES[self._language]
        return (with_minutes if minute else on_the_hour).format(
            hour=self.words.spell(hour, conventions.HOUR_RULES.get(self._language)),
            minute=self.words.spell(minute),
        )

    def fraction(self, whole: int, numerator: int, denominator: int) -> str | None:
        """Say a fraction as the decimal that it equals, since ICU has no words for fractions."""
        number = whole + Decimal(numerator) / denominator
        return self.number(number) if cldr.can_spell(number) else None

    def _value(self, match: Match) -> Decimal | None:
        """Give the value of the group ``numeral`` with its sign, if that can be spelled."""
        number = numerals.value(match["numeral"], self.words.decimal_separator)
        if number is None or not self.can_spell(number):
            return None
        if self.words.decimal_separator == "," and _GROUPED_IN_ENGLISH.fullmatch(match["numeral"]):
            self.doubts.append(f"the comma of {match['numeral']} is read as a decimal comma")
        is_negative = match.groupdict().get("minus") or match.groupdict().get("late_minus")
        return number.copy_negate() if is_negative else number

    def _date_with_year_first(self, match: Match) -> str | None:
        return self._long_date(year=int(match[1]), month=int(match[3]), day=int(match[4]))

    def _date_with_year_last(self, match: Match) -> str | None:
        day = int(match[1])
        month = int(match[3])
        could_be_either = max(day, month) <= _MONTHS_IN_A_YEAR
        has_month_first = self.words.puts_month_first and match[2] != "."
        if month > _MONTHS_IN_A_YEAR or (could_be_either and has_month_first):
            day, month = month, day
        written = self._long_date(year=int(match[4]), month=month, day=day)
        if written and could_be_either and day != month and match[2] != ".":
            self.doubts.append(f"{match[0]} is read as {written}")
        return written

    def _long_date(self, year: int, month: int, day: int) -> str | None:
        try:
            date = datetime.date(year, month, day)
        except ValueError:
            return None
        return self.words.long_date(date) if year >= _FIRST_GREGORIAN_YEAR else None

    def _article_and_ordinal(self, match: Match) -> str:
        rules = conventions.ORDINALS_AFTER[self._language].get(match[1].lower())
        return f"{match[1]} {self.words.spell(int(match[2]), rules)}"

    def _day(self, match: Match) -> str:
        return self.words.spell(int(match[1]), conventions.DAY_RULES.get(self._language))

    def _year_of_month(self, match: Match) -> str:
        return f"{match[1]} {self.year(int(match[2]))}"

    def _time(self, match: Match) -> str:
        said = self.time(int(match["hour"]), int(match["minute"]))
        if match["second"]:
            return f"{said}, {self.words.counted(int(match['second']), 'unit/second')}"
        return said

    def _euros_and_cents(self, match: Match) -> str:
        """Turn ``5€50`` into ``5,50 €``."""
        return f"{match[1]}{self.words.decimal_separator}{match[2]} €"

    def _money_after_sign(self, match: Match) -> str | None:
        """In ``5 € 10 Leute``, the sign belongs to the number before it."""
        before = match.string[max(match.start() - 2, 0) : match.start()].rstrip()
        return None if match["gap"] and before[-1:].isdigit() else self._money(match)

    def _money(self, match: Match) -> str | None:
        amount = self._value(match)
        scale = self.scales().get(match["scale"].lower()) if match["scale"] else 1
        if amount is None or scale is None:
            return None
        return self.money(amount, scale, self._currencies[match["currency"]])

    def _fraction(self, match: Match) -> str | None:
        numerator = int(match["numerator"])
        denominator = int(match["denominator"])
        is_usual = denominator in _DENOMINATORS or match["slash"] == FRACTION_SLASH
        if not (is_usual and 0 < numerator < denominator):
            return None
        words = self.fraction(int(match["whole"] or 0), numerator, denominator)
        return self._negative(words) if words and match["minus"] else words

    def _negative(self, words: str) -> str:
        return self.words.spell(-2).replace(self.words.spell(2), words)

    def _first_of_several(self, match: Match) -> str | None:
        """Put a pause between numbers, or ``20-5`` would sound like 25."""
        if not match[2]:
            return None
        self.doubts.append(f"{_word_around(match)} is read as separate numbers")
        return f"{match[1]}, "

    def _measure(self, match: Match) -> str | None:
        number = self._value(match)
        if number is None or not cldr.can_spell(number):
            return None
        unit = conventions.UNITS[match["unit"]]
        if unit == "percent" and self._language in conventions.PERCENT:
            return conventions.PERCENT[self._language].format(self.number(number))
        return self.words.counted(number, f"unit/{unit}")

    def _ordinal(self, match: Match) -> str | None:
        number = self._value(match)
        if number is None or number != int(number):
            return None
        rules = conventions.ORDINAL_ENDINGS[self._language][match["ending"].casefold()]
        return self.words.spell(int(number), rules)

    def _number(self, match: Match) -> str:
        numeral = match["numeral"]
        number = self._value(match)
        if number is not None and not re.fullmatch(r"0\d+", numeral):
            return self.number(number)
        if numeral.isdigit() and not match["minus"]:
            return self.digits(numeral)
        self.doubts.append(f"{_word_around(match)} is read as separate numbers")
        groups = re.findall(r"\d+", numeral)
        return ", ".join(self._group(digits) for digits in groups)

    def _group(self, digits: str) -> str:
        is_short = len(digits) <= 3 and not digits.startswith("0")
        return self.words.spell(int(digits)) if is_short else self.digits(digits)


def _substitute(pattern: str, say: Callable[[Match], str | None], text: str) -> str:
    """Apply a rule, with a space between its words and a letter that touches them, as in "mp3"."""

    def replacement(match: Match) -> str:
        words = say(match)
        if words is None:
            return match[0]
        before = text[max(match.start() - 1, 0) : match.start()]
        after = text[match.end() : match.end() + 1]
        return f"{_gap(before, words[0])}{words}{_gap(after, words[-1])}"

    return re.sub(pattern, replacement, text)


def _gap(neighbour: str, edge: str) -> str:
    """Korean, like the scripts without spaces, writes a counting word right after its number."""
    is_joined = scripts.is_unspaced(edge) or "가" <= edge <= "힣"
    return " " if neighbour.isalnum() and edge != " " and not is_joined else ""


def _word_around(match: Match) -> str:
    """Quote a match with the digits and marks that touch it, up to a few of them."""
    before = re.split(r"[^\d.,:/-]", match.string[max(match.start() - 20, 0) : match.start()])[-1]
    after = re.split(r"[^\d.,:/-]", match.string[match.end() : match.end() + 20])[0]
    return f"{before}{match[0][:40]}{after}".strip(".,:/")
