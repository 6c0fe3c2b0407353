"""Reading pronouncing dictionaries, as CMU, Kaldi and the Montreal Forced Aligner write them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from halfstep.data.text.normaliser import Normaliser
from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError

_QUOTED_CELL = re.compile(r'(^|\t)"([^\t]*)"(?=\t|$)')  # as a spreadsheet saves some
_COMMENT = re.compile(r"(?:^;;;|^#|\s#).*")
_WORD_AND_TAB = re.compile(r"\S+\t")
_DECIMAL = re.compile(r"\d*\.\d+(?:[eE][-+]?\d+)?|\d+\.|\d+[eE]-\d+")
_SYLLABLE_BREAK = "."
_VARIANT_NUMBER = re.compile(r"\(\d+\)$")


def entries(path: Path, encoding: str | None = None) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the word and phones of lines such as ``WORD(2)  W ER1 D``, without probabilities."""
    rows = list(_rows(path, encoding))
    # A whole number may be a phone, as in SAMPA, or a tone. So one decision holds for the file.
    number_columns = min((_leading_probabilities(fields) for _, fields in rows), default=0)
    for word, fields in rows:
        start = max(_after_decimals(fields), number_columns)
        yield word, tuple(field for field in fields[start:] if field != _SYLLABLE_BREAK)


def _rows(path: Path, encoding: str | None) -> Iterator[tuple[str, list[str]]]:
    """Yield each word with the fields that follow it."""
    lines = [_QUOTED_CELL.sub(r"\1\2", line) for line in read_lines(path, encoding)]
    lines = [_COMMENT.sub("", line).strip() for line in lines]
    lines = [line for line in lines if line]
    # Where a tab ends the words, one such as "New York" may have spaces.
    has_tabs = any(map(_WORD_AND_TAB.match, lines))
    for line in lines:
        word, *rest = line.split("\t" if has_tabs and "\t" in line else None)
        fields = " ".join(rest).split()
        if fields:
            yield _VARIANT_NUMBER.sub("", word.strip()), fields


def _leading_probabilities(fields: Sequence[str]) -> int:
    """Count the leading fields that could be probabilities, and leave at least one phone."""
    for count, field in enumerate(fields[:-1]):
        if field not in ("0", "1") and not _DECIMAL.fullmatch(field):
            return count
    return len(fields) - 1


def _after_decimals(fields: Sequence[str]) -> int:
    """Count the leading numbers up to the last with a point, which no phone has."""
    count = 0
    for position, field in enumerate(fields, 1):
        if _DECIMAL.fullmatch(field):
            count = position
        elif not field.isdecimal():
            break
    return count


def read_dictionary(
    path: Path, normaliser: Normaliser, encoding: str | None = None
) -> dict[str, str]:
    """Map each word, in lower case, to the phones of its first pronunciation."""
    dictionary: dict[str, str] = {}
    for word, phones in entries(path, encoding):
        dictionary.setdefault(normaliser.lower(word), " ".join(phones))
    if not dictionary:
        raise UsageError(
            f"{path} is not a pronouncing dictionary. A line is a word and its phones."
        )
    return dictionary
