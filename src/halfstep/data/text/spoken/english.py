"""What English says in its own way: years, dates, times, dollars and cents, and fractions."""

import re
from decimal import Decimal

from halfstep.data.text.spoken import conventions, numerals
from halfstep.data.text.spoken.numerals import NUMERAL
from halfstep.data.text.spoken.reader import ALONE, DASH, LAST, Match, Reader, Rule, any_of

_SCALES = {
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "trillion": 10**12,
}
_SCALE_NAMES = {value: name for name, value in _SCALES.items()}
_OTHER_SCALES = {"hundred": 100, "b": 10**9, "tn": 10**12, "mil": 10**6, "grand": 10**3}
_COINS = {
    "USD": ("dollar", "cent", "cents"),
    "EUR": ("euro", "cent", "cents"),
    "GBP": ("pound", "penny", "pence"),
}
"""The currency's name, and that of its hundredth for one and for several."""
_FRACTION_NAMES = {2: ("half", "halves"), 4: ("quarter", "quarters")}
_LARGEST = 10**15  # English has exact words for more than other languages have
_POWERS = {"²": "squared", "³": "cubed"}

_YEAR = r"(?:1\d|20)\d\d"
_WORDS_BEFORE_YEARS = "in|since|from|until|till|before|after|by|year|circa|early|late|mid|ad"
_BEFORE_A_YEAR = re.compile(rf"\b(?:{_WORDS_BEFORE_YEARS})[ -]$", re.IGNORECASE)
_PLURAL = r"(?!(?:was|is|has|as|his|its|this|thus)\b)(?:[a-z]+s|people|men|women|children|feet)"
_COUNTED_THING = re.compile(rf" {_PLURAL}\b")
_FIRST_USUAL_YEAR = 1700


class EnglishReader(Reader):
    """Reads numbers as English does."""

    def date_rules(self) -> list[Rule]:
        """``March 3, 1999``, ``3 March 1999``, ``1990-1995``, ``1960s`` and ``in 1963``."""
        abbreviations = [*(month[:3] for month in self.words.months), "Sept"]
        # "may" and "march" are verbs.
        lowered = [name.lower() for name in self.words.months if name not in ("May", "March")]
        names = [*self.words.months, *abbreviations]
        month = rf"\b(?P<month>{any_of([*names, *map(str.upper, names), *lowered])})\b"
        day = rf"{ALONE}(?P<day>[12]\d|3[01]|0?[1-9])(?:st|nd|rd|th)?\b{LAST}"
        year = rf"(?P<year>{_YEAR})\b{LAST}"
        return [
            *super().date_rules(),
            (rf"{month}\.? {day}(?:(?P<comma>,?) {year})?", self._month_and_day),
            (rf"(?:[Tt]he )?{day} (?:of )?{month}(?:(?P<comma>,?) {year})?", self._day_of_month),
            (rf"{month}\.?,? {year}", self._month_and_year),
            (rf"(?:['\u2019]|{ALONE})({_YEAR}|[1-9]0)(?<=0)['\u2019]?s\b", self._decade),
            (rf"(?<![\w$£€.,-])({_YEAR}){DASH}({_YEAR}|\d\d){LAST}(?!\w)", self._years),
        ]

    def time_rules(self) -> list[Rule]:
        """``7.05 pm`` and ``10:00-11:00``, beside the times of every language."""
        half_day = r" ?(?P<half>[AaPp])(?:\.[Mm]\.(?=,| [a-z])|\.?[Mm]\b)"
        clock = r"(?<![\d.,:$£€])(1[0-2]|0?[1-9])(?:[:.]([0-5]\d))?"
        return [
            (rf"(?<=\d:\d\d) ?{DASH} ?(?=\d\d?:\d\d)", lambda _: " to "),
            (clock + half_day, self._time_of_half_day),
            *super().time_rules(),
        ]

    def amount_rules(self) -> list[Rule]:
        """Ranges, cents and powers come first, and years only before the plain numbers."""
        *particular, plain_number = super().amount_rules()
        sign = any_of(sign for sign in conventions.CURRENCIES if not sign.isalpha())
        first = rf"{ALONE}(?P<sign>{sign})?(?P<first>{NUMERAL})(?P<percent>%?)"
        return [
            (rf"{first}{DASH}(?P<second_sign>{sign})?(?P<second>{NUMERAL}){LAST}", self._range),
            (rf"({NUMERAL})¢", self._cents),
            (r"(?:\bNo\. ?|(?<!\w)#)(?=\d)", lambda _: "number "),
            (r"(?<=\d)[²³](?![\u2070-\u2079¹²³])", lambda match: _POWERS[match[0]]),
            *particular,
            (rf"(?<![\w.,:/+#])(?<!\s-)(?<!^-){_YEAR}{LAST}(?!\w)", self._lone_year),
            plain_number,
        ]

    def scales(self) -> dict[str, int]:
        """Give those of every language, and those of India and of the newspapers."""
        return super().scales() | _SCALES | _OTHER_SCALES

    def number(self, number: Decimal) -> str:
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

    def money(self, amount: Decimal, scale: int, currency: str) -> str | None:
        """Say "one dollar, fifty cents", and "one point five million dollars"."""
        if amount < 0:
            said = self.money(amount.copy_abs(), scale, currency)
            return said and f"minus {said}"
        if currency not in _COINS:
            return super().money(amount, scale, currency)
        unit, coin, coins = _COINS[currency]
        if scale > 1:
            return f"{self.number(amount)} {_SCALE_NAMES.get(scale, 'hundred')} {unit}s"
        if amount != round(amount, 2):
            return f"{self.number(amount)} {unit}s"
        whole, cents = divmod(int(amount * 100), 100)
        parts = []
        if whole or not cents:
            parts.append(self._count(whole, unit, f"{unit}s"))
        if cents:
            parts.append(self._count(cents, coin, coins))
        return ", ".join(parts)

    def time(self, hour: int, minute: int) -> str:
        """Say "ten oh five", "ten o'clock" or "fourteen hundred"."""
        if minute == 0:
            return self.words.spell(hour) + (" o'clock" if 1 <= hour <= 12 else " hundred hours")
        return f"{self.words.spell(hour)} {'oh ' if minute < 10 else ''}{self.words.spell(minute)}"

    def fraction(self, whole: int, numerator: int, denominator: int) -> str:
        """Say "three quarters", or "two and one half"."""
        ordinal = self.words.spell(denominator, "ordinal").removeprefix("one ")
        singular, plural = _FRACTION_NAMES.get(denominator, (ordinal, f"{ordinal}s"))
        part = self._count(numerator, singular, plural)
        return f"{self.words.spell(whole)} and {part}" if whole else part

    def _count(self, count: int, singular: str, plural: str) -> str:
        return f"{self.words.spell(count)} {singular if count == 1 else plural}"

    def _month(self, match: Match) -> str:
        start = match["month"].capitalize()
        return next(month for month in self.words.months if month.startswith(start))

    def _ordinal_day(self, match: Match) -> str:
        return self.words.spell(int(match["day"]), "ordinal")

    def _and_year(self, match: Match) -> str:
        return f"{match['comma']} {self.year(int(match['year']))}" if match["year"] else ""

    def _month_and_day(self, match: Match) -> str:
        return f"{self._month(match)} {self._ordinal_day(match)}{self._and_year(match)}"

    def _day_of_month(self, match: Match) -> str:
        return f"the {self._ordinal_day(match)} of {self._month(match)}{self._and_year(match)}"

    def _month_and_year(self, match: Match) -> str:
        return f"{self._month(match)} {self.year(int(match['year']))}"

    def _decade(self, match: Match) -> str:
        return re.sub("y$", "ie", self.year(int(match[1]))) + "s"

    def _years(self, match: Match) -> str | None:
        if _COUNTED_THING.match(match.string, match.end()):
            return None
        return f"{self.year(int(match[1]))} to {self.year(int(match[2]))}"

    def _lone_year(self, match: Match) -> str | None:
        """Take four digits for a year if most of the signs say so."""
        year = int(match[0])
        text_before = match.string[max(match.start() - 10, 0) : match.start()]
        signs_of_a_year = [
            year >= _FIRST_USUAL_YEAR,
            _BEFORE_A_YEAR.search(text_before) is not None,
            _COUNTED_THING.match(match.string, match.end()) is None,
        ]
        return self.year(year) if signs_of_a_year.count(True) >= 2 else None

    def _time_of_half_day(self, match: Match) -> str:
        hour = int(match[1])
        minute = int(match[2] or 0)
        return f"{self.time(hour, minute) if minute else self.words.spell(hour)} {match['half']} m"

    def _cents(self, match: Match) -> str:
        return "one cent" if match[1] == "1" else f"{match[1]} cents"

    def _range(self, match: Match) -> str | None:
        """Turn ``$5-10`` into ``5 to $10``, so that "million" and the currency end the range."""
        first = numerals.value(match["first"], ".")
        second = numerals.value(match["second"], ".")
        is_telephone_number = re.fullmatch(r"\d{3}-\d{4}", match[0])
        if first is None or second is None or first >= second or is_telephone_number:
            return None
        if match["second_sign"] and match["sign"] != match["second_sign"]:
            return None
        return f"{match['first']}{match['percent']} to {match['sign'] or ''}{match['second']}"
