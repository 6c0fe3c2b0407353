"""Dates and times of day."""

import datetime

from halfstep.data.text.spoken import conventions, numerals
from halfstep.data.text.spoken.numbers import Numbers
from halfstep.data.text.spoken.rules import ALONE, LAST, Match, Rule, any_of

_FIRST_GREGORIAN_YEAR = 1583  # ICU gives earlier dates in the Julian calendar
_MONTHS_IN_A_YEAR = 12


class Dates:
    """Says a language's dates and times."""

    def __init__(self, numbers: Numbers) -> None:
        self.numbers = numbers
        self.words = numbers.words
        self._language = numbers.words.language

    def rules(self) -> list[Rule]:
        """List the rules. A date in digits gets its month's name, and is then read as those are."""
        mark = r"([./-]|\. )" if self._language in conventions.SPACED_DATES else "([./-])"
        return [
            (rf"{ALONE}(\d{{4}}){mark}(\d\d?)\2(\d\d?){LAST}", self._date_with_year_first),
            (rf"{ALONE}(\d\d?){mark}(\d\d?)\2(\d{{4}}){LAST}", self._date_with_year_last),
            *self.named_date_rules(),
            *self.time_rules(),
        ]

    def named_date_rules(self) -> list[Rule]:
        """Days and years that stand beside a month's name, or beside a word for "year"."""
        months = any_of(month for month in self.words.months if not numerals.has_digits(month))
        articles = any_of(conventions.ORDINALS_AFTER.get(self._language, ()))
        year_words = any_of(conventions.YEARS_BEFORE.get(self._language, ()))
        return [
            (rf"{ALONE}[12]\d{{3}}(?<!1000)(?=({year_words}))", self._year_before_its_word),
            (rf"\b((?i:{articles})) (\d{{1,3}})\.(?= \w)", self._article_and_ordinal),
            (rf"{ALONE}([0-3]?\d)\.?(?= (?i:{months})\b)", self._day),
            (rf"\b((?i:{months})) ([12]\d{{3}}){LAST}", self._year_of_month),
        ]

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

    def time(self, hour: int, minute: int) -> str:
        """Say a time of day."""
        minutes = self.words.spell(minute)
        if self._language not in conventions.TIMES:
            padded = self.numbers.digits(f"{minute:02}") if minute < 10 else minutes
            return f"{self.words.spell(hour)} {padded}"
        on_the_hour, with_minutes = conventions.TIMES[self._language]
        hours = self.words.spell(hour, conventions.HOUR_RULES.get(self._language))
        return (with_minutes if minute else on_the_hour).format(hour=hours, minute=minutes)

    def _date_with_year_first(self, match: Match) -> str | None:
        return self._long_date(year=int(match[1]), month=int(match[3]), day=int(match[4]))

    def _date_with_year_last(self, match: Match) -> str | None:
        day = int(match[1])
        month = int(match[3])
        # With points, the day comes first everywhere.
        could_be_either = max(day, month) <= _MONTHS_IN_A_YEAR and "." not in match[2]
        if month > _MONTHS_IN_A_YEAR or (could_be_either and self.words.puts_month_first):
            day, month = month, day
        written = self._long_date(year=int(match[4]), month=month, day=day)
        if written and could_be_either and day != month:
            self.numbers.doubts.append(f"{match[0]} is read as {written}")
        return written

    def _long_date(self, year: int, month: int, day: int) -> str | None:
        try:
            date = datetime.date(year, month, day)
        except ValueError:
            return None
        return self.words.long_date(date) if year >= _FIRST_GREGORIAN_YEAR else None

    def _year_before_its_word(self, match: Match) -> str:
        return self.words.spell(int(match[0]), conventions.YEARS_BEFORE[self._language][match[1]])

    def _article_and_ordinal(self, match: Match) -> str:
        rules = conventions.ORDINALS_AFTER[self._language].get(match[1].lower())
        return f"{match[1]} {self.words.spell(int(match[2]), rules)}"

    def _day(self, match: Match) -> str:
        return self.words.spell(int(match[1]), conventions.DAY_RULES.get(self._language))

    def _year_of_month(self, match: Match) -> str:
        return f"{match[1]} {self.numbers.year(int(match[2]))}"

    def _time(self, match: Match) -> str:
        said = self.time(int(match["hour"]), int(match["minute"]))
        if match["second"]:
            return f"{said}, {self.words.counted(int(match['second']), 'unit/second')}"
        return said
