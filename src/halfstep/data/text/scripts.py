"""Scripts that are written without spaces between words: Chinese, Japanese, Thai and others."""

import re
import unicodedata
from collections.abc import Iterable

from halfstep.data.text.icu import icu

CHINESE_AND_JAPANESE = (
    "\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff"  # kana, and marks that stand for a character
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
)
"""These have no spaces at all. The others have them between phrases."""
UNSPACED = (
    f"{CHINESE_AND_JAPANESE}"
    "\u0e00-\u0eff"  # Thai and Lao
    "\u0f00-\u0fff"  # Tibetan
    "\u1000-\u109f"  # Burmese
    "\u1780-\u17ff"  # Khmer
)
"""The characters of all such scripts, for a regular expression's class."""

_RUN = re.compile(f"[{UNSPACED}]+")
_VOWEL_AND_TONE_MARKS = "".join(
    mark for mark in map(chr, range(0x0E00, 0x3100)) if unicodedata.category(mark)[0] == "M"
)
_TOKEN = re.compile(rf"[{UNSPACED}][{_VOWEL_AND_TONE_MARKS}]*|[^\s{UNSPACED}]+")
_SPACE_BESIDE = re.compile(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])")
_MAX_WORDS_IN_A_SPACED_RUN = 2  # on average, since dictionaries differ in what a word is
_OPENING_CATEGORIES = ("Ps", "Pi")


def is_unspaced(character: str) -> bool:
    """Tell whether a character belongs to a script without spaces."""
    return _RUN.fullmatch(character) is not None


def has_unspaced(text: str) -> bool:
    """Tell whether any character of a text belongs to a script without spaces."""
    return not text.isascii() and _RUN.search(text) is not None


def tokens(text: str) -> list[str]:
    """Split a text into its words, of which each character of a script without spaces is one."""
    return _TOKEN.findall(text) if has_unspaced(text) else text.split()


def is_mostly_unspaced(texts: Iterable[str]) -> bool:
    """Tell whether most ``tokens`` of the texts are characters of a script without spaces."""
    found = [is_unspaced(token[0]) for text in texts for token in tokens(text)]
    return found.count(True) > len(found) / 2


def lacks_word_spaces(texts: Iterable[str]) -> bool:
    """Tell whether texts leave such a script unspaced. AISHELL's, for one, space their words."""
    runs = [run for text in texts for run in text.split() if has_unspaced(run)]
    return sum(len(split_words(run)) for run in runs) > _MAX_WORDS_IN_A_SPACED_RUN * len(runs)


def without_optional_spaces(text: str) -> str:
    """Remove each space beside a script that needs none. Some corpora write them, and some not."""
    return _SPACE_BESIDE.sub("", text)


def split_words(run: str) -> list[str]:
    """Split a text that has no spaces into words, by ICU's dictionaries. They add up to the text.

    Punctuation stays with the word that it follows, or that it opens.
    """
    if not has_unspaced(run):
        return [run]

    words: list[str] = []
    is_open = False
    start = 0
    # ICU takes no lone surrogate, which is what a command line makes of a stray byte.
    for encodable in icu("breakers").WordBreaker(run.encode(errors="replace").decode(), "und"):
        part = run[start : start + len(encodable)]
        start += len(part)
        opens = unicodedata.category(part[0]) in _OPENING_CATEGORIES
        starts_word = opens or has_unspaced(part) or part[0].isalnum()
        if not words or (starts_word and not is_open and _may_part(words[-1], part)):
            words.append(part)
        else:
            words[-1] += part
        is_open = opens
    return words


def _may_part(left: str, right: str) -> bool:
    """Words of other scripts, such as "Wi-Fi", stay whole."""
    return not (left[-1].isascii() and right[0].isascii())


def display_width(text: str) -> int:
    """Count terminal cells: a wide character takes two, and a combining mark none."""
    wide = [character for character in text if unicodedata.east_asian_width(character) in "WF"]
    combining = [character for character in text if unicodedata.category(character) == "Mn"]
    return len(text) + len(wide) - len(combining)
