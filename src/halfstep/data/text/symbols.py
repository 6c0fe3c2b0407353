"""A synthesizer's symbol table, with the rules that turn text into those symbols."""

import math
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from halfstep.data.text import english, espeak

PAD = "_"
END = "~"

_VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
_CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
_STRESSES = ("", "0", "1", "2")
_STRESSED_VOWELS = [vowel + stress for vowel in _VOWELS.split() for stress in _STRESSES]
_ARPABET = sorted(f"@{phone}" for phone in [*_CONSONANTS.split(), *_STRESSED_VOWELS])
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
PUBLISHED = {
    148: (*"_-!'(),.:;? ", *_LETTERS, *_ARPABET),
    66: (*"_~", *_LETTERS, *"!'\"(),-.:;? "),
    149: (*"_~", *_LETTERS, *"!'(),-.:;? ", *_ARPABET),
}
"""The symbol tables of published Tacotrons, by their size."""

_BRACES = re.compile(r"\{([^{}]*)\}")
_WORDS = re.compile(r"(\w+(?:'\w+)*)")
# Where to split a text, the best first: after sentences, clauses and words.
_BREAKS = (
    r"(?<=[.!?।؟])[\"')]*\s+|(?<=[。\uff01\uff1f])",
    r"(?<=[,;:،])\s+|(?<=[、\uff0c])",
    r"\s+(?![^{]*\})",
)


def looks_english(texts: Iterable[str]) -> bool:
    """Tell whether at most one letter in 500 is outside ASCII."""
    letters = [character for text in texts for character in text if character.isalpha()]
    foreign = [letter for letter in letters if not letter.isascii()]
    return len(foreign) <= len(letters) / 500


@dataclass(frozen=True)
class Symbols:
    """A synthesizer's text front end. Text goes through ``clean``, ``spell`` and ``encode``."""

    table: tuple[str, ...] = (PAD, END)
    """Characters, and phones with an ``@`` before them."""
    language: str = "en"
    """English gets its numbers and abbreviations spelled out."""
    espeak: bool = False
    """Whether espeak-ng turns the text into IPA first."""
    dictionary: dict[str, str] = field(default_factory=dict)
    """The phones of the words that are not spelled by their letters."""

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {symbol: i for i, symbol in enumerate(self.table) if symbol not in (PAD, END)}

    def clean(self, text: str) -> str:
        """Return the text in lower case and single spaces. Phones in braces stay as they are."""
        is_english = re.fullmatch(r"en(glish|[-_].*)?", self.language.lower())
        parts = []
        for part, is_in_braces in _split_at_braces(unicodedata.normalize("NFC", text)):
            if is_in_braces:
                parts.append("{" + part + "}")
            elif is_english:
                parts.append(english.clean(part))
            else:
                parts.append(part.lower())
        return " ".join("".join(parts).split())

    def spell(self, cleaned: Sequence[str]) -> list[list[str]]:
        """Return each text's symbols, whether or not the table has them."""
        texts = espeak.phonemize(cleaned, self.language) if self.espeak else cleaned
        return [self._spell_text(text) for text in texts]

    def _spell_text(self, text: str) -> list[str]:
        symbols = []
        for part, is_in_braces in _split_at_braces(text):
            if is_in_braces:
                symbols += _phone_symbols(part)
                continue
            for token in _WORDS.split(part):  # the words, and what lies between them
                phones = self.dictionary.get(token)
                if phones:
                    symbols += _phone_symbols(phones)
                else:
                    symbols += [character for character in token if character not in (PAD, END)]
        return symbols

    def missing(self, spelled: Iterable[Iterable[str]]) -> list[str]:
        """List the symbols of these texts that the table lacks."""
        used = {symbol for symbols in spelled for symbol in symbols}
        return sorted(used - self._ids.keys())

    def extended(self, spelled: Iterable[Iterable[str]]) -> Self:
        """Return a copy with the symbols that these texts need at the end of its table."""
        return replace(self, table=(*self.table, *self.missing(spelled)))

    def encode(self, symbols: Iterable[str]) -> list[int]:
        """Turn symbols into indices of the table. It leaves out what ``missing`` names."""
        ids = [self._ids[symbol] for symbol in symbols if symbol in self._ids]
        if END in self.table:
            ids.append(self.table.index(END))
        return ids


def _split_at_braces(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each part of the text, and whether it stood in braces."""
    for index, part in enumerate(_BRACES.split(text)):
        yield part, index % 2 == 1


def _phone_symbols(phones: str) -> list[str]:
    return [f"@{phone}" for phone in phones.split()]


def is_spoken(symbol: str) -> bool:
    """Tell whether leaving the symbol out would change what is said."""
    is_phone = len(symbol) > 1
    return is_phone or unicodedata.category(symbol)[0] in "LNMS"


def sentences(cleaned: str, max_characters: int) -> Iterator[str]:
    """Yield the sentences of a text, and those that are too long in even parts."""
    sentence_break, *finer_breaks = _BREAKS
    for sentence in _split(cleaned, sentence_break):
        yield from _shorten(sentence, max_characters, finer_breaks)


def _shorten(text: str, max_characters: int, breaks: Sequence[str]) -> Iterator[str]:
    """Split at the first of ``breaks``, what is still too long at the next, and last anywhere."""
    if len(text) <= max_characters:
        yield text
        return
    if not breaks:
        for start in range(0, len(text), max_characters):
            yield text[start : start + max_characters]
        return
    even_length = len(text) / math.ceil(len(text) / max_characters)
    parts: list[str] = []
    for fragment in _split(text, breaks[0]):
        is_short = bool(parts) and len(parts[-1]) < even_length
        if is_short and len(parts[-1]) + len(fragment) < max_characters:
            parts[-1] += f" {fragment}"
        else:
            parts.append(fragment)
    for part in parts:
        yield from _shorten(part, max_characters, breaks[1:])


def _split(text: str, pattern: str) -> list[str]:
    return [part for part in re.split(pattern, text) if part]
