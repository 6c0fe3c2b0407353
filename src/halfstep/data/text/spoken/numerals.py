"""The value of digits with points, commas and spaces among them."""

import re
import unicodedata
from decimal import Decimal

NUMERAL = r"(?:(?<!\d)(?<!\d[.,])\d+(?:[.,]\d+)*+|(?<![\w.])\.\d+)"
"""A regular expression for all of one, which starts nowhere inside it."""
FRACTION_SLASH = "\u2044"

_DIGIT = re.compile(r"[\d¼-¾⅐-⅞]")
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
_OTHER_FORM = re.compile("[¼-¾⅐-⅞℃℉\uff04\uff05\uffe1\uffe5]|(?<=\\d)[\uff0e\uff1a](?=\\d)")
_NOT_SAID = re.compile(r"(?<=\d)(?:_(?=\d{3}\b)|[.,][-\u2013](?= ?(?:€|EUR|CHF)))")  # 1_000; 5,- €
_DASHES = dict.fromkeys("\u2010\u2011\u2012\u2212\uff0d", "-") | dict.fromkeys("\u301c\uff5e", "~")
_GROUPED_BY_COMMAS = r"[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}"  # or in pairs, as in India
_GROUPED_BY_POINTS = r"[1-9]\d{0,2}(?:\.\d{3})+"
_THIN_SPACES = "\u00a0\u2009\u202f'\u2019"  # Switzerland groups with apostrophes
_SPACED_GROUPS = re.compile(rf"(?<![\d.,:])[1-9]\d{{0,2}}(?:[ {_THIN_SPACES}]\d{{3}})+(?!\d)")


def has_digits(text: str) -> bool:
    """Tell whether a text has a digit of any script, or a fraction such as ½."""
    return _DIGIT.search(text) is not None


def in_ascii(text: str, decimal_separator: str) -> str:
    """Write a text's numerals with ASCII digits and signs, no spaces inside, and one between."""
    text = _OTHER_DIGIT.sub(lambda match: str(unicodedata.digit(match[0])), text)
    text = _OTHER_FORM.sub(lambda match: _plain_form(match[0]), text)
    arabic_separators = {"\u066b": decimal_separator, "\u066c": ""}
    text = text.translate(str.maketrans(_DASHES | arabic_separators))
    text = _NOT_SAID.sub("", text)

    def joined(match: re.Match[str]) -> str:
        # Where commas group digits, "100 200" is two numbers, and only "100 000" is surely one.
        are_several = decimal_separator == "." and re.search(" [1-9]", match[0])
        return match[0] if are_several and " 0" not in match[0] else re.sub(r"\D", "", match[0])

    return re.sub(r"\s+", " ", _SPACED_GROUPS.sub(joined, text))


def _plain_form(character: str) -> str:
    plain = unicodedata.normalize("NFKC", character)
    return f" {plain}" if FRACTION_SLASH in plain else plain  # or 2½ would become 21/2


def value(numeral: str, decimal_separator: str) -> Decimal | None:
    """Give a numeral's value by the language's separators, or else by the opposite ones.

    Some numerals, such as ``1.2.3``, have none.
    """
    for point in (decimal_separator, "," if decimal_separator == "." else "."):
        grouped = _GROUPED_BY_COMMAS if point == "." else _GROUPED_BY_POINTS
        match = re.fullmatch(rf"(\d*|{grouped})(?:[{point}](\d+))?", numeral)
        if match is None:
            continue
        whole = re.sub(r"\D", "", match[1])
        # In English "1,5" may be a list, but "0,5" and "1.250,5" are another language's decimals.
        has_foreign_comma = point == "," and decimal_separator == "."
        if not has_foreign_comma or whole == "0" or whole != match[1]:
            return Decimal(f"{whole or 0}.{match[2]}" if match[2] else whole)
    return None
