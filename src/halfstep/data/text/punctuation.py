"""Dropping punctuation, except for the marks that words and numbers are spelled with."""

import itertools
import re
import unicodedata

from halfstep.data.text import scripts

APOSTROPHES = "'\u2018`\u00b4"
SPOKEN_MARKS = "%&@#‰\u066a\u104c\u104d\u104e\u104f"
"""Unicode calls these punctuation, but they stand for words. The last four are Burmese."""

_INSIDE_WORDS = (
    f"{APOSTROPHES}-"
    "·‧"  # Catalan's middle dot
    "\u05be\u05f3\u05f4"  # Hebrew's hyphen, geresh and gershayim
    "\u058a"  # Armenian's hyphen
)
TIBETAN_DOT = "\u0f0b"
"""It stands between syllables, and is the only mark that a script without spaces keeps."""
_INSIDE_WORDS_OF = {"fi": ":", "sv": ":"}  # as in "EU:n"
_HEBREW_LETTER = re.compile("[\u05d0-\u05ea]")
_GERESH = "\u05f3"
_INSIDE_NUMBERS = ".,:/\u066b\u066c"
_OVER_LETTERS = "\u055b\u055c\u055e"  # Armenian writes ! and ? on a word's stressed vowel
_JOINERS = "\u200c\u200d\u180e"  # invisible, but they change how a word is spelled
_SEPARATING_SYMBOLS = "|¦<>^~`\u00b4▁♪♫"

_MARK = re.compile(r"[^\w\s]|_")
_EDGE_APOSTROPHE = re.compile("['\u2018]")
_GAP = "\0"
"""Stands for dropped punctuation, until it is known what lies on both sides."""
_GAPS_IN_UNSPACED_TEXT = re.compile(
    f"(?<=[{scripts.CHINESE_AND_JAPANESE}]){_GAP}+(?=[{scripts.CHINESE_AND_JAPANESE}])"
)


def drop(text: str, language: str | None) -> str:
    """Put a space in the place of punctuation, or nothing where the script has no spaces."""
    inside_words = _INSIDE_WORDS + _INSIDE_WORDS_OF.get(language or "", "")
    # English does not sound those of "dogs'" and "'em", and its corpora seldom write them.
    kept_at_edges = set() if language == "en" else _elisions(text)

    def replacement(match: re.Match[str]) -> str:
        mark = match[0]
        before, after = _neighbours(match)
        is_inside = _is_in_word(before) and _is_in_word(after)
        if _is_in_number(before, mark, after) or (is_inside and mark == TIBETAN_DOT):
            return mark
        if scripts.has_unspaced(before + after):
            return _outside_words(mark)
        if is_inside and mark in inside_words:
            return mark
        if is_inside and mark in "[]":  # an editor's, as in "[T]he"
            return ""
        if match.start() in kept_at_edges or _is_hebrew_abbreviation(before, mark, after):
            return mark
        return _outside_words(mark)

    text = _MARK.sub(replacement, text)
    return _GAPS_IN_UNSPACED_TEXT.sub("", text).replace(_GAP, " ")


def split_off(word: str) -> list[str]:
    """Split a word from the punctuation before and after it. The three parts may be empty."""
    inside = [index for index, character in enumerate(word) if _is_in_word(character)]
    if not inside:
        return [word]
    return [word[: inside[0]], word[inside[0] : inside[-1] + 1], word[inside[-1] + 1 :]]


def split_at_marks(text: str) -> list[str]:
    """Split a text into runs of letters and runs of other characters. An apostrophe parts none."""
    runs = itertools.groupby(text, lambda character: character == "'" or _is_in_word(character))
    return ["".join(run) for _, run in runs]


def _neighbours(match: re.Match[str]) -> tuple[str, str]:
    text = match.string
    before = text[match.start() - 1] if match.start() else " "
    after = text[match.end()] if match.end() < len(text) else " "
    return before, after


def _is_in_word(character: str) -> bool:
    """Tell whether words are spelled with it. ``str.isalnum`` lacks vowel signs and joiners."""
    return unicodedata.category(character)[0] in "LMN" or character in _JOINERS


def _is_in_number(before: str, mark: str, after: str) -> bool:
    if not after.isdigit():
        return False
    if before.isspace() or before in "($£€":
        return mark in "-."
    if scripts.is_unspaced(before):
        return mark == "-"
    return mark in _INSIDE_NUMBERS and before.isdigit()


def _is_hebrew_abbreviation(before: str, mark: str, after: str) -> bool:
    """A geresh may end a word, and a plain quotation mark is often typed for gershayim."""
    if not _HEBREW_LETTER.match(before):
        return False
    return mark == _GERESH or (mark == '"' and _HEBREW_LETTER.match(after) is not None)


def _elisions(text: str) -> set[int]:
    """Find the apostrophes that begin or end a word, as in "po'", and are no pair of quotes."""
    kept = set()
    opening = []
    for match in _EDGE_APOSTROPHE.finditer(text):
        before, after = _neighbours(match)
        if _is_in_word(after):
            if not _is_in_word(before):
                opening.append(match.start())
        elif opening:
            opening.pop()
        elif _is_in_word(before) and not before.isdigit():
            kept.add(match.start())
    # A curved one that opens a word can only be a quotation mark.
    return kept | {position for position in opening if text[position] == "'"}


def _outside_words(mark: str) -> str:
    category = unicodedata.category(mark)
    if category == "Cf":  # invisible
        return mark if mark in _JOINERS else ""
    if mark in _OVER_LETTERS:
        return ""
    if mark in SPOKEN_MARKS:
        return mark
    return _GAP if category[0] in "PC" or mark in _SEPARATING_SYMBOLS else mark
