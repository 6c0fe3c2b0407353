"""Plain numbers, telephone numbers, and digits that make no single number."""

import re
from decimal import Decimal

from halfstep.data.text import scripts
from halfstep.data.text.spoken import cldr, numerals
from halfstep.data.text.spoken.numerals import NUMERAL
from halfstep.data.text.spoken.rules import (
    ALONE,
    LAST,
    MINUS,
    Match,
    Rule,
    is_negative,
    word_around,
)

_GROUPED_OR_DECIMAL = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_DATE_OR_TIME = re.compile(r"(?:[1-9]|[1-3]\d)\.(?:\d\.(?!\d)|[0-5]\d(?![.,]?\d))")
_MAYBE_A_TELEPHONE = re.compile(r"\d{10,11}(?<!0000)")
_PADDED = re.compile(r"0\d+")


class Numbers:
    """Says a language's numbers. It drops no digit or sign, and notes where it has to guess.

    Attributes:
        words: The language's.
        doubts: How each thing was read that could also be read otherwise.
    """

    plus = "+"
    """What is said before a country's code. ICU has no word for it."""

    def __init__(self, locale: str) -> None:
        self.words = cldr.number_words(locale)
        self.doubts: list[str] = []

    def telephone_rules(self) -> list[Rule]:
        """``+44 20 7946 0958``, ``(555) 123-4567`` and ``555-1234``, but not ``500-1000``."""
        area = r"(?:\(\d{2,4}\) ?|\d{1,4}-){1,2}"
        return [
            (r"(?<!\w)\+\d(?:[ ()-]{0,2}\d){9,14}(?![.,]?\d)", self._telephone),
            (rf"{ALONE}(?:{area}\d{{3,4}}-|\d{{3}}\.\d{{3}}\.)\d{{4}}{LAST}", self._telephone),
            (rf"(?<![\w$£€.,-])\d{{3}}-\d{{4}}(?<![05]0){LAST}", self._short_telephone),
        ]

    def rules(self) -> list[Rule]:
        """Read whatever digits the other rules have left."""
        return [(rf"{MINUS}(?P<numeral>{NUMERAL})", self._numeral)]

    def spell(self, number: Decimal) -> str:
        """Say a number that passes ``can_spell``."""
        return self.words.spell(number)

    def can_spell(self, number: Decimal) -> bool:
        """Tell whether ``spell`` says all of it."""
        return cldr.can_spell(number)

    def year(self, year: int) -> str:
        """Say a year."""
        return self.words.spell(year, "numbering-year")

    def digits(self, digits: str) -> str:
        """Say digits one by one."""
        gap = "" if scripts.has_unspaced(self.words.spell(1)) else " "
        return gap.join(self.words.spell(int(digit)) for digit in digits)

    def negative(self, words: str) -> str:
        """Put the language's "minus" before an amount."""
        return self.words.spell(-2).replace(self.words.spell(2), words)

    def value(self, match: Match) -> Decimal | None:
        """Give the value of the group ``numeral`` with its sign, if that can be spelled."""
        number = numerals.value(match["numeral"], self.words.decimal_separator)
        if number is None or not self.can_spell(number):
            return None
        self._doubt_separator(match)
        return number.copy_negate() if is_negative(match) else number

    def doubt_parts(self, match: Match) -> None:
        """Note that the digits around a match are not read as one number."""
        self.doubts.append(f"{word_around(match)} is read as separate numbers")

    def _doubt_separator(self, match: Match) -> None:
        """Note a doubtful separator. Texts with decimal commas often quote English numbers."""
        if self.words.decimal_separator != ",":
            return
        numeral = match["numeral"]
        either = _GROUPED_OR_DECIMAL.fullmatch(numeral)
        if either and either[1] == ",":
            self.doubts.append(f"the comma of {numeral} is read as a decimal comma")
        elif either and not self.words.groups_with_points:
            self.doubts.append(f"the point of {numeral} is read as one between thousands")
        elif _DATE_OR_TIME.match(match.string, match.start("numeral")):
            self.doubts.append(f"{numeral} is read as a decimal, and not as a date or a time")

    def _telephone(self, match: Match) -> str:
        groups = ", ".join(map(self.digits, re.findall(r"\d+", match[0])))
        return self.plus + groups if match[0].startswith("+") else groups

    def _short_telephone(self, match: Match) -> str:
        self.doubts.append(f"{match[0]} is read as a telephone number")
        return self._telephone(match)

    def _numeral(self, match: Match) -> str:
        numeral = match["numeral"]
        number = self.value(match)
        if number is None or _PADDED.fullmatch(numeral):
            words = self._in_parts(match)
            return self.negative(words) if match["minus"] else words
        if _MAYBE_A_TELEPHONE.fullmatch(numeral):
            self.doubts.append(f"{numeral} is read as an amount, and not digit by digit")
        return self.spell(number)

    def _in_parts(self, match: Match) -> str:
        """Say a numeral that has no value, or more digits than ICU's rules can take."""
        numeral = match["numeral"]
        if numeral.isdigit():
            return self.digits(numeral)
        number = numerals.value(numeral, self.words.decimal_separator)
        if number is None:
            self.doubt_parts(match)
            return self.between_parts(numeral).join(map(self._part, re.findall(r"\d+", numeral)))
        whole, _, decimals = f"{number:f}".partition(".")
        is_sayable = self.can_spell(Decimal(whole))
        words = self.words.spell(int(whole)) if is_sayable else self.digits(whole)
        return f"{words}{self.words.point}{self.digits(decimals)}" if decimals else words

    def between_parts(self, numeral: str) -> str:
        """Give what is said between the parts of a numeral such as ``1.2.3``."""
        return ", "

    def _part(self, digits: str) -> str:
        is_short = len(digits) <= 3 and not digits.startswith("0")
        return self.words.spell(int(digits)) if is_short else self.digits(digits)
