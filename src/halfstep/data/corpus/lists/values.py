"""What the values of a whole column say about it."""

import re
import unicodedata
from collections.abc import Callable, Collection
from functools import cached_property

from halfstep.data.corpus.lists.table import Table
from halfstep.data.corpus.locate import TRANSCRIPT_EXTENSIONS

# ruff: noqa: RUF001  # punctuation of many scripts
_NUMBER = re.compile(r"[-+]?\d[\d.,:]*+(?:[eE][-+]?\d+|\s?m?s)?(?<![.,])")
_LABEL_NUMBER = re.compile(r"0\d+|\d{1,4}")
_CODE = re.compile(r"[-\w./\\:#?=&%]++(?<![.?])", re.ASCII)
_FILE = re.compile(r"\S\.[a-z][a-z\d]{1,3}\Z|\.(?:TXT|LAB|TextGrid)\Z")
_LONGEST_ENDING = len(".TextGrid")
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b[JS]r)[.?!…。？！।॥؟۔።][\"'”’»」)]?\Z")
_UNSPACED_PHRASE = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u9fff]{5}")
_TO_SPELL_OUT = re.compile(r"[\d$€£%&§°+\[(<]|\w\.\s*\w")  # numbers, signs, tags, abbreviations
_LETTERS = re.compile(r"[^\W\d_]+")

_MAX_WORDS_IN_NAME = 4
_TELLING_SHARE = 0.25
"""Of a column's values. Many transcripts are single words, and few names are anything else."""
_STRAY_SHARE = 0.02
_MAX_DISTINCT_SHARE = 0.75
_SAME_TEXT_SHARE = 0.75


class Column:
    """A column of a table, judged by all its values."""

    def __init__(self, table: Table, index: int) -> None:
        self.index = index
        self.label = table.label(index)
        self._table = table
        self._counts = table.counts(index)
        self.filled = self._counts.total()
        self.distinct = len(self._counts)
        self.example = next(iter(self._counts), "")

    def share(self, test: Callable[[str], object]) -> float:
        """Return the share of the values that pass a test, or 0 if there are none."""
        passed = sum(count for value, count in self._counts.items() if test(value))
        return passed / max(self.filled, 1)

    def mostly(self, test: Callable[[str], object]) -> bool:
        """Tell whether over half of the values pass a test. It stops as soon as that is sure."""
        half = self.filled / 2
        passed = 0
        failed = 0
        for value, count in self._counts.items():
            if test(value):
                passed += count
            else:
                failed += count
            if passed > half or failed >= half:
                break
        return passed > half

    def holds_only(self, words: Collection[str]) -> bool:
        """Tell whether every value is one of these lower-case words."""
        return bool(self.filled) and all(value.lower() in words for value in self._counts)

    @property
    def is_dense(self) -> bool:
        """Whether most rows fill it."""
        return self.filled > len(self._table.rows) / 2

    @property
    def repeats(self) -> bool:
        """Whether its values come again and again, as speakers and classes do."""
        return self.distinct <= _MAX_DISTINCT_SHARE * self.filled

    @cached_property
    def has_numbers(self) -> bool:
        """Whether it holds counts, durations or times."""
        return self.mostly(_NUMBER.fullmatch)

    @cached_property
    def has_files(self) -> bool:
        """Whether it holds the names of files."""
        return not self.has_numbers and self.mostly(_is_file_name)

    @cached_property
    def has_transcript_files(self) -> bool:
        """Whether it holds the names of text files."""
        return self.mostly(
            lambda value: value[-_LONGEST_ENDING:].lower().endswith(TRANSCRIPT_EXTENSIONS)
        )

    @cached_property
    def has_words(self) -> bool:
        """Whether it holds words, and not numbers, files or codes such as ``p225``."""
        return not (self.has_numbers or self.has_files or self.mostly(_is_code))

    @cached_property
    def has_sentences(self) -> bool:
        """Whether its values end as sentences do."""
        return self.has_words and self.share(_SENTENCE_END.search) >= _TELLING_SHARE

    @cached_property
    def has_phrases(self) -> bool:
        """Whether its values have several words, and are not capitalised as names are."""
        return self.has_words and self.share(_is_phrase) >= _TELLING_SHARE

    @property
    def has_prose(self) -> bool:
        """Whether it reads as speech, and not as names or classes."""
        return self.has_sentences or self.has_phrases

    @property
    def has_any_phrase(self) -> bool:
        """Whether more than a stray value is a phrase."""
        return self.share(_is_phrase) > _STRAY_SHARE

    @cached_property
    def may_be_names(self) -> bool:
        """Whether, but for stray ones, its values are short and end as no sentence does."""
        return self.share(_is_no_name) <= _STRAY_SHARE

    @property
    def may_be_labels(self) -> bool:
        """Whether it holds words, codes or small whole numbers, not files or measures."""
        if self.has_numbers:
            return self.mostly(_LABEL_NUMBER.fullmatch)
        return not self.has_files

    def pairs_with(self, other: "Column") -> list[tuple[str, str]]:
        """Return the different pairs of values in the rows that fill both columns."""
        pairs = ((row.cell(self.index), row.cell(other.index)) for row in self._table.rows)
        return list({(str(own), str(others)) for own, others in pairs if own and others})

    def has_same_text(self, other: "Column") -> bool:
        """Tell whether two columns differ only as a text does from its normalised form."""
        if not 0.5 <= self.distinct / max(other.distinct, 1) <= 2:
            return False
        pairs = self.pairs_with(other)
        differing = [(first, second) for first, second in pairs if first != second]
        reworded = [pair for pair in differing if _is_reworded(*pair)]
        if len(reworded) > _TELLING_SHARE * len(pairs):
            return False
        shared = sum(len(first) for first, second in pairs if first == second)
        total = shared
        for first, second in differing:
            shorter, longer = sorted((_trigrams(first), _trigrams(second)), key=len)
            shared += len(shorter & longer)
            total += len(shorter)
        return total > 0 and shared >= _SAME_TEXT_SHARE * total


def _is_file_name(value: str) -> bool:
    ending = value[-_LONGEST_ENDING:]
    return "." in ending and _FILE.search(ending) is not None


def _is_code(value: str) -> bool:
    return bool(_CODE.fullmatch(value) and re.search(r"[\d_/\\]", value))


def _is_no_name(value: str) -> bool:
    return len(value.split()) > _MAX_WORDS_IN_NAME or _SENTENCE_END.search(value) is not None


def _is_phrase(value: str) -> bool:
    words = value.split()
    if len(words) < 2:
        return _UNSPACED_PHRASE.search(value) is not None
    is_capitalised = words[0].istitle() and (words[-1][0].isupper() or words[-1].isdecimal())
    return not is_capitalised or len(words) > _MAX_WORDS_IN_NAME


def _is_reworded(first: str, second: str) -> bool:
    """Tell whether two texts differ in letters, although neither has anything to spell out."""
    if _TO_SPELL_OUT.search(first) or _TO_SPELL_OUT.search(second):
        return False
    shorter, longer = sorted((_letters(first), _letters(second)), key=len)
    return shorter not in longer


def _trigrams(text: str) -> set[str]:
    """Return the runs of three letters, across spaces and punctuation but not across numbers."""
    trigrams: set[str] = set()
    for letters in map(_letters, re.split(r"\d+", text)):
        trigrams.update(letters[start : start + 3] for start in range(len(letters) - 2))
    return trigrams


def _letters(text: str) -> str:
    """Return a text's letters, without their case or accents."""
    return "".join(_LETTERS.findall(unicodedata.normalize("NFKD", text).casefold()))
