"""What English says in its own way: years, dates, times, dollars and cents, and fractions."""

import re
import unicodedata
from decimal import Decimal

from halfstep.data.text.spoken import conventions, numerals
from halfstep.data.text.spoken.amounts import Amounts
from halfstep.data.text.spoken.dates import Dates
from halfstep.data.text.spoken.numbers import Numbers
from halfstep.data.text.spoken.numerals import NUMERAL
from halfstep.data.text.spoken.rules import ALONE, DASH, LAST, Match, Rule, any_of, text_before

_SCALE_NAMES = {10**3: "thousand", 10**6: "million", 10**9: "billion", 10**12: "trillion"}
_COINS = {
    "USD": ("dollar", "cent", "cents"),
    "EUR": ("euro", "cent", "cents"),
    "GBP": ("pound", "penny", "pence"),
}
"""The currency's name, and that of its hundredth for one and for several."""
_FRACTION_NAMES = {2: ("half", "halves"), 4: ("quarter", "quarters")}
_LARGEST = 10**15  # English has exact words for more than other languages have
_POWERS = {"2": "squared", "3": "cubed"}
_SIGNS = {
    "+": "plus",
    "±": "plus or minus",
    "\u00d7": "times",
    "÷": "divided by",
    "=": "equals",
    "<": "less than",
    ">": "more than",
    "≤": "at most",
    "≥": "at least",
    "~": "about",
    "≈": "about",
}
_SIGN = f"[{''.join(_SIGNS)}]"

_YEAR = r"(?:1\d|20)\d\d"
_WORDS_BEFORE_YEARS = "in|since|from|until|till|before|after|by|year|circa|early|late|mid|ad"
_BEFORE_A_YEAR = re.compile(rf"\b(?:{_WORDS_BEFORE_YEARS})[ -]$", re.IGNORECASE)
_PLURAL = r"(?!(?:was|is|has|as|his|its|this|thus)\b)(?:[a-z]+s|people|men|women|children|feet)"
_COUNTED_THING = re.compile(rf" {_PLURAL}\b")
_FIRST_USUAL_YEAR = 1700


class EnglishNumbers(Numbers):
    """Says numbers as English does."""

    plus = "plus "

    def rules(self) -> list[Rule]:
        """Years come before the plain numbers."""
        year = rf"(?<![\w.,:/+#])(?<!\s-)(?<!^-){_YEAR}{LAST}(?!\w)"
        return [(year, self._lone_year), *super().rules()]

    def spell(self, number: Decimal) -> str:
        """Say a number with all of its decimals, as in "two point zero"."""
        whole, _, decimals = f"{number.copy_abs():f}".partition(".")
        words = self.words.spell(int(whole))
        if decimals:
            words += f" point {self.digits(decimals)}"
        return f"minus {words}" if number < 0 else words

    def can_spell(self, number: Decimal) -> bool:
        """Decimals are said one by one, so there may be any number of them."""
        return number.copy_abs() < _LARGEST

    def year(self, year: int) -> str:
        """Say a year in pairs of digits, unless it is one such as 2005."""
        if year % 1000 < 10:
            return self.words.spell(year)
        return super().year(year).replace("oh-", "oh ")

    def between_parts(self, numeral: str) -> str:
        """Versions and addresses keep their points."""
        return ", " if "," in numeral else " point "

    def _lone_year(self, match: Match) -> str | None:
        """Take four digits for a year if most of the signs say so."""
        year = int(match[0])
        signs_of_a_year = [
            year >= _FIRST_USUAL_YEAR,
            _BEFORE_A_YEAR.search(text_before(match, 10)) is not None,
            _COUNTED_THING.match(match.string, match.end()) is None,
        ]
        return self.year(year) if signs_of_a_year.count(True) >= 2 else None


class EnglishDates(Dates):
    """Says dates and times as English does."""

    def named_date_rules(self) -> list[Rule]:
        """``March 3, 1999``, ``3 March 1999``, ``1990-1995`` and ``1960s``."""
        abbreviations = [*(month[:3] for month in self.words.months), "Sept"]
        # "may" and "march" are verbs.
        lowered = [name.lower() for name in self.words.months if name not in ("May", "March")]
        names = [*self.words.months, *abbreviations]
        month = rf"\b(?P<month>{any_of([*names, *map(str.upper, names), *lowered])})\b"
        # "In May 5 million" and "in May 15%" name no day.
        counted = any_of([*conventions.UNITS, *_SCALE_NAMES.values(), "percent", "€"])
        end = rf"\b{LAST}(?! ?(?:{counted})(?!\w))"
        day = rf"{ALONE}(?<![$£€])(?P<day>[12]\d|3[01]|0?[1-9])(?:st|nd|rd|th)?{end}"
        year = rf"(?P<year>{_YEAR}){end}"
        return [
            (rf"{month}\.? {day}(?:(?P<comma>,?) {year})?", self._month_and_day),
            (rf"(?:[Tt]he )?{day} (?:of )?{month}(?:(?P<comma>,?) {year})?", self._day_of_month),
            (rf"{month}\.?,? {year}", self._month_and_year),
            (rf"(?:['\u2019]|{ALONE})({_YEAR}|[1-9]0)(?<=0)['\u2019]?s\b", self._decade),
            (rf"(?<![\w$£€.,-])({_YEAR}){DASH}({_YEAR}|\d\d){LAST}(?!\w)", self._years),
        ]

    def time_rules(self) -> list[Rule]:
        """``7.05 pm``, beside the times of every language."""
        half_day = r" ?(?P<half>[AaPp])(?:\.[Mm]\.(?=,| [a-z])|\.?[Mm]\b)"
        clock = r"(?<![\d.,:$£€])(1[0-2]|0?[1-9])(?:[:.]([0-5]\d))?"
        return [(clock + half_day, self._time_of_half_day), *super().time_rules()]

    def time(self, hour: int, minute: int) -> str:
        """Say "ten oh five", "ten o'clock" or "fourteen hundred hours"."""
        if minute == 0:
            return self.words.spell(hour) + (" o'clock" if 1 <= hour <= 12 else " hundred hours")
        return f"{self.words.spell(hour)} {'oh ' if minute < 10 else ''}{self.words.spell(minute)}"

    def _month(self, match: Match) -> str:
        start = match["month"].capitalize()
        return next(month for month in self.words.months if month.startswith(start))

    def _ordinal_day(self, match: Match) -> str:
        return self.words.spell(int(match["day"]), "ordinal")

    def _and_year(self, match: Match) -> str:
        return f"{match['comma']} {self.numbers.year(int(match['year']))}" if match["year"] else ""

    def _month_and_day(self, match: Match) -> str:
        return f"{self._month(match)} {self._ordinal_day(match)}{self._and_year(match)}"

    def _day_of_month(self, match: Match) -> str:
        return f"the {self._ordinal_day(match)} of {self._month(match)}{self._and_year(match)}"

    def _month_and_year(self, match: Match) -> str:
        return f"{self._month(match)} {self.numbers.year(int(match['year']))}"

    def _decade(self, match: Match) -> str:
        return re.sub("y$", "ie", self.numbers.year(int(match[1]))) + "s"

    def _years(self, match: Match) -> str | None:
        goes_forward = match[2] > match[1][-len(match[2]) :]  # unlike the month 2024-03
        if not goes_forward or _COUNTED_THING.match(match.string, match.end()):
            return None
        return f"{self.numbers.year(int(match[1]))} to {self.numbers.year(int(match[2]))}"

    def _time_of_half_day(self, match: Match) -> str:
        hour = int(match[1])
        minute = int(match[2] or 0)
        return f"{self.time(hour, minute) if minute else self.words.spell(hour)} {match['half']} m"


class EnglishAmounts(Amounts):
    """Says amounts as English does."""

    def rules(self) -> list[Rule]:
        """Cents, powers and signs, beside the amounts of every language."""
        pair = rf"([$£€])({NUMERAL}) (to|and|or) \1?({NUMERAL})"
        power = r"(?<=\d)(?:\^-?\d+|⁻?[⁰¹²³⁴-⁹]+)"
        sign = rf"(?<=\d) ?{_SIGN} ?(?=[-$£€]?\d)|(?<![\w=<>+-]){_SIGN}(?= ?[$£€]?\d)"
        return [
            (rf"{pair}(?= (?:{any_of(_SCALE_NAMES.values())})\b)", self._shared_scale),
            (rf"({NUMERAL})¢", self._cents),
            (r"(\d/\d\d?)(?:rd|th)s?\b", lambda match: match[1]),
            (r"(?:\bNo\. ?|(?<!\w)#)(?=\d)", lambda _: "number "),
            (rf"(?<!\w)({NUMERAL})(?:e|E(?=[-+]))\+?(-?\d+)\b", self._scientific),
            (power, self._power),
            (r"(?<![\d.,'])(\d)['\u2032] ?(\d\d?)[\"\u2033]", self._feet_and_inches),
            (r"(?<=\d) - (?=[\d. ]{1,20}=)", lambda _: " minus "),
            (rf"(?!(?<=\d)~)(?:{sign})", self._sign),
            *super().rules(),
        ]

    def money(self, amount: Decimal, scale: int, currency: str) -> str | None:
        """Say "one dollar, fifty cents", and "one point five million dollars"."""
        if amount < 0:
            said = self.money(amount.copy_abs(), scale, currency)
            return said and f"minus {said}"
        if currency not in _COINS:
            return super().money(amount, scale, currency)
        unit, coin, coins = _COINS[currency]
        if scale in _SCALE_NAMES:
            return f"{self.numbers.spell(amount)} {_SCALE_NAMES[scale]} {unit}s"
        amount *= scale
        if not self.numbers.can_spell(amount):
            return None
        if amount != round(amount, 2):
            return f"{self.numbers.spell(amount)} {unit}s"
        whole, cents = divmod(int(amount * 100), 100)
        parts = []
        if whole or not cents:
            parts.append(self._count(whole, unit, f"{unit}s"))
        if cents:
            parts.append(self._count(cents, coin, coins))
        return ", ".join(parts)

    def fraction(self, whole: int, numerator: int, denominator: int) -> str:
        """Say "three quarters", or "two and one half"."""
        ordinal = self.words.spell(denominator, "ordinal").removeprefix("one ")
        singular, plural = _FRACTION_NAMES.get(denominator, (ordinal, f"{ordinal}s"))
        part = self._count(numerator, singular, plural)
        return f"{self.words.spell(whole)} and {part}" if whole else part

    def _count(self, count: int, singular: str, plural: str) -> str:
        return f"{self.words.spell(count)} {singular if count == 1 else plural}"

    def _shared_scale(self, match: Match) -> str | None:
        """Turn ``$1.5 and $2 billion`` into ``1.5 and $2 billion``."""
        sign, first, word, second = match.groups()
        if (numerals.value(first, ".") or 0) >= (numerals.value(second, ".") or 0):
            return None
        self.numbers.doubts.append(f"in {match[0]}, the scale word counts for both amounts")
        return f"{first} {word} {sign}{second}"

    def _cents(self, match: Match) -> str:
        return "one cent" if match[1] == "1" else f"{match[1]} cents"

    def _scientific(self, match: Match) -> str:
        return f"{match[1]} times ten to the power of {match[2]}"

    def _power(self, match: Match) -> str:
        exponent = unicodedata.normalize("NFKC", match[0]).lstrip("^").replace("\u2212", "-")
        return _POWERS.get(exponent, f"to the power of {exponent}")

    def _feet_and_inches(self, match: Match) -> str:
        feet = self._count(int(match[1]), "foot", "feet")
        return f"{feet} {self._count(int(match[2]), 'inch', 'inches')}"

    def _sign(self, match: Match) -> str:
        word = _SIGNS[match[0].strip()]
        before = " " if match[0].startswith(" ") else ""
        after = "" if match.string[match.end()] == " " else " "
        return f"{before}{word}{after}"
