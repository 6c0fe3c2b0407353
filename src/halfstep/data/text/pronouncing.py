"""Reading pronouncing dictionaries, as CMU, Kaldi and the Montreal Forced Aligner write them."""

import re
from collections.abc import Iterator
from pathlib import Path

from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError

_QUOTED_CELL = re.compile(r'(^|\t)"([^\t]*)"(?=\t|$)')  # as a spreadsheet saves some
_TRAILING_COMMENT = re.compile(r"\s#.*")
_PROBABILITY = re.compile(r"[\d.]+")
_VARIANT_NUMBER = re.compile(r"\(\d+\)$")


def entries(path: Path, encoding: str | None = None) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the word and phones of lines such as ``WORD(2)  W ER1 D``, without probabilities."""
    for raw_line in read_lines(path, encoding):
        line = _QUOTED_CELL.sub(r"\1\2", raw_line)
        fields = _TRAILING_COMMENT.sub("", line).split()
        if len(fields) < 2 or line.startswith((";;;", "#")):
            continue
        word = _VARIANT_NUMBER.sub("", fields[0])
        phones = tuple(field for field in fields[1:] if not _PROBABILITY.fullmatch(field))
        yield word, phones


def read_dictionary(path: Path, encoding: str | None = None) -> dict[str, str]:
    """Map each word, in lower case, to the phones of its first pronunciation."""
    dictionary: dict[str, str] = {}
    for word, phones in entries(path, encoding):
        dictionary.setdefault(word.lower(), " ".join(phones))
    if not dictionary:
        raise UsageError(
            f"{path} is not a pronouncing dictionary. A line is a word and its phones."
        )
    return dictionary
