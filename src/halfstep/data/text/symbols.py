"""A synthesizer's symbol table, with the rules that turn text into those symbols."""

import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from halfstep.data.text import english, pronouncing

PAD, END = "_", "~"

_VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
_CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
_ARPABET = sorted(
    f"@{phone}"
    for phone in [*_CONSONANTS.split(), *(v + s for v in _VOWELS.split() for s in ("", *"012"))]
)
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
PUBLISHED = {
    148: (*"_-!'(),.:;? ", *_LETTERS, *_ARPABET),
    66: (*"_~", *_LETTERS, *"!'\"(),-.:;? "),
    149: (*"_~", *_LETTERS, *"!'(),-.:;? ", *_ARPABET),
}

_BRACES = re.compile(r"\{([^{}]*)\}")
# Where to cut a text, the best first: after sentences, clauses and words.
_BREAKS = (
    r"(?<=[.!?।؟])[\"')]*\s+|(?<=[。\uff01\uff1f])",
    r"(?<=[,;:،])\s+|(?<=[、\uff0c])",
    r"\s+(?![^{]*\})",
)


def looks_english(texts: Iterable[str]) -> bool:
    letters = [c for text in texts for c in text if c.isalpha()]
    return sum(not c.isascii() for c in letters) <= len(letters) / 500


@dataclass(frozen=True)
class Symbols:
    table: tuple[str, ...] = (PAD, END)
    """Characters, and phones with an ``@`` before them."""
    language: str = "en"
    """English gets its numbers and abbreviations spelled out."""
    espeak: bool = False
    dictionary: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {s: number for number, s in enumerate(self.table) if s not in (PAD, END)}

    def clean(self, text: str) -> str:
        """In lower case and single spaces. Phones in braces stay as they are."""
        is_english = re.fullmatch(r"en(glish|[-_].*)?", self.language.lower())
        parts = _BRACES.split(unicodedata.normalize("NFC", text))
        parts[::2] = [english.clean(part) if is_english else part.lower() for part in parts[::2]]
        parts[1::2] = [f"{{{part}}}" for part in parts[1::2]]
        return " ".join("".join(parts).split())

    def spell(self, cleaned: Sequence[str]) -> list[list[str]]:
        """Each text's symbols, whether or not the table has them."""
        texts = pronouncing.espeak(cleaned, self.language) if self.espeak else cleaned
        return [list(self._spell(text)) for text in texts]

    def _spell(self, text: str) -> Iterator[str]:
        for at, part in enumerate(_BRACES.split(text)):
            for word in re.split(r"(\w+(?:'\w+)*)", part) if at % 2 == 0 else [""]:
                if phones := part if at % 2 else self.dictionary.get(word):
                    yield from (f"@{phone}" for phone in phones.split())
                else:
                    yield from (c for c in word if c not in (PAD, END))

    def missing(self, spelled: Iterable[Iterable[str]]) -> list[str]:
        return sorted({symbol for symbols in spelled for symbol in symbols} - self._numbers.keys())

    def extended(self, spelled: Iterable[Iterable[str]]) -> Self:
        return replace(self, table=(*self.table, *self.missing(spelled)))

    def encode(self, symbols: Iterable[str]) -> list[int]:
        """It leaves out what ``missing`` names."""
        numbers = [self._numbers[symbol] for symbol in symbols if symbol in self._numbers]
        return [*numbers, self.table.index(END)] if END in self.table else numbers


def is_spoken(symbol: str) -> bool:
    """Whether leaving it out would change what is said."""
    return len(symbol) > 1 or unicodedata.category(symbol)[0] in "LNMS"


def sentences(cleaned: str, most_characters: int, level: int = 0) -> Iterator[str]:
    """One at a time, and those that are too long in even parts."""
    if level and len(cleaned) <= most_characters:
        yield cleaned
    elif level == len(_BREAKS):
        yield from (
            cleaned[at:][:most_characters] for at in range(0, len(cleaned), most_characters)
        )
    else:
        parts, even = list[str](), len(cleaned) / -(-len(cleaned) // most_characters or 1)
        for piece in filter(None, re.split(_BREAKS[level], cleaned)):
            fits = parts and len(parts[-1]) < even and len(parts[-1]) + len(piece) < most_characters
            if level and fits:
                parts[-1] += f" {piece}"
            else:
                parts.append(piece)
        for part in parts:
            yield from sentences(part, most_characters, level + 1)
