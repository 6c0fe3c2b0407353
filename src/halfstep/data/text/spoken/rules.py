"""Rules that put words in the place of digits, and the parts that their patterns are made of."""

import re
from collections.abc import Callable, Iterable

from halfstep.data.text import scripts

Match = re.Match[str]
Rule = tuple[str, Callable[[Match], str | None]]
"""A pattern, and what gives the words for a match. ``None`` leaves it to the later rules."""

HANGUL = "가-힣"
JOINED = scripts.UNSPACED + HANGUL
"""Korean, like the scripts without spaces, writes a counting word right after its number."""
WORD_END = rf"(?![^\W{JOINED}])"
ALONE = r"(?<!\d)(?<!\d[.,:/-])"
"""Not after a digit, nor after a mark that follows one."""
LAST = r"(?![.,:/-]?\d)"
MINUS = rf"(?P<minus>(?<![^\W{scripts.UNSPACED}])(?<![-).,%])[-\u2013])?"
DASH = "[-\u2013\u2014~]"

_JOINED_LETTER = re.compile(f"[{JOINED}]")


def any_of(words: Iterable[str]) -> str:
    """Make a pattern that matches any of the words, the longest first, and nothing without one."""
    return "|".join(re.escape(word) for word in sorted(words, key=len, reverse=True)) or "(?!)"


def apply_rule(rule: Rule, text: str) -> str:
    """Apply a rule, with a space between its words and a letter that touches them, as in "mp3"."""
    pattern, say = rule

    def replacement(match: Match) -> str:
        words = say(match)
        if words is None:
            return match[0]
        before = text_before(match, 1)
        after = text[match.end() : match.end() + 1]
        return f"{_gap(before, words[0])}{words}{_gap(after, words[-1])}"

    return re.sub(pattern, replacement, text)


def _gap(neighbour: str, edge: str) -> str:
    touches = neighbour.isalnum() and edge not in " ,"
    return " " if touches and not _JOINED_LETTER.search(neighbour + edge) else ""


def is_negative(match: Match) -> bool:
    """Tell whether a match has ``MINUS``, or a minus after its currency's sign."""
    return bool(match["minus"] or match.groupdict().get("late_minus"))


def text_before(match: Match, length: int) -> str:
    """Give up to ``length`` characters before a match."""
    return match.string[max(match.start() - length, 0) : match.start()]


def word_around(match: Match) -> str:
    """Quote a match with the digits and marks that touch it, up to a few of them."""
    before = re.split(r"[^\d.,:/-]", text_before(match, 20))[-1]
    after = re.split(r"[^\d.,:/-]", match.string[match.end() : match.end() + 20])[0]
    return f"{before}{match[0][:40]}{after}".strip(".,:/")
