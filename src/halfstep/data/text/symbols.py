"""A synthesizer's symbol table, with the rules that turn text into those symbols."""

import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from halfstep.data.text import (
    english,
    espeak,
    languages,
    punctuation,
    scripts,
    spoken,
    tags,
    version_1,
)
from halfstep.data.text.normaliser import VERSION, Normaliser, require_version

PAD = "_"
END = "~"
UNKNOWN_LANGUAGE = "other"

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
_WORDS_OF_VERSION_1 = re.compile(r"(\w+(?:'\w+)*)")
# Where these are letters, as in Buckwalter's Arabic, they need symbols of their own.
_ESCAPED = {PAD: f"\\{PAD}", END: f"\\{END}"}


@dataclass(frozen=True)
class Symbols:
    """A synthesizer's text front end. Text goes through ``clean``, ``spell`` and ``encode``."""

    table: tuple[str, ...] = (PAD, END)
    """Characters, and phones with an ``@`` before them."""
    language: str = "en"
    """That in which numbers are spelled out. English also gets its abbreviations."""
    espeak: bool = False
    """Whether espeak-ng turns the text into IPA first."""
    dictionary: dict[str, str] = field(default_factory=dict)
    """The phones of the words that are not spelled by their letters."""
    normalise: bool = True
    """If not, a text is taken as it is written, and braces are characters like any other."""
    version: int = VERSION
    """Of the text rules that the model was trained with."""

    def __post_init__(self) -> None:
        require_version(self.version)

    @property
    def normaliser(self) -> Normaliser:
        """The normaliser that has the same language and rules."""
        language = None if self.language == UNKNOWN_LANGUAGE else self.language
        return Normaliser(language=language, is_on=self.normalise, version=self.version)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {symbol: i for i, symbol in enumerate(self.table) if symbol not in (PAD, END)}

    def clean(self, text: str) -> str:
        """Return the text as it is said, in lower case. Phones in braces stay as they are."""
        parts = []
        for part, is_in_braces in self._split_at_braces(unicodedata.normalize("NFC", text)):
            parts.append("{" + part + "}" if is_in_braces else self._clean_words(part))
        return " ".join("".join(parts).split())

    def _clean_words(self, text: str) -> str:
        if not self.normalise:
            return text
        if self.version == 1:
            return version_1.clean_for_voice(text, self.language)
        text = self._spell_numbers_of(text).text
        if languages.code(self.language) == "en":
            return english.spell_abbreviations(english.in_ascii(text))
        return self.normaliser.lower(text)

    def without_phones(self, text: str) -> str:
        """Return a text without what it has in braces."""
        return " ".join(part for part, is_phones in self._split_at_braces(text) if not is_phones)

    def spell_numbers(self, text: str) -> spoken.Spoken:
        """Spell out a text's numbers by the current rules, outside its braces.

        Version 1 says some amounts wrongly, so new text goes through this before ``clean``. A
        voice that has learnt digits as symbols keeps them.
        """
        if not self.normalise or (self.version == 1 and self._has_learnt_digits):
            return spoken.Spoken(text, doubts=[])
        parts = []
        doubts = []
        for part, is_in_braces in self._split_at_braces(text):
            said = (
                spoken.Spoken("{" + part + "}", [])
                if is_in_braces
                else self._spell_numbers_of(part)
            )
            parts.append(said.text)
            doubts += said.doubts
        return spoken.Spoken("".join(parts), doubts)

    def _spell_numbers_of(self, words: str) -> spoken.Spoken:
        """Remove tags, then spell numbers. In words, "[inaudible 00:01:23]" would be no tag."""
        without_tags = words if self.version == 1 else tags.remove(words)
        return spoken.spell_numbers(without_tags, self.language)

    @cached_property
    def _has_learnt_digits(self) -> bool:
        is_english = languages.code(self.language) == "en"
        return not is_english and any(symbol.isdigit() for symbol in self.table)

    def _split_at_braces(self, text: str) -> Iterator[tuple[str, bool]]:
        """Yield each part of the text, and whether it stood in braces."""
        for index, part in enumerate(_BRACES.split(text) if self.normalise else [text]):
            yield part, index % 2 == 1

    def spell(self, cleaned: Sequence[str]) -> list[list[str]]:
        """Return each text's symbols, whether or not the table has them."""
        texts = espeak.phonemize(cleaned, self.language) if self.espeak else cleaned
        return [self._spell_text(text) for text in texts]

    def _spell_text(self, text: str) -> list[str]:
        symbols = []
        for part, is_in_braces in self._split_at_braces(text):
            if is_in_braces:
                symbols += _phone_symbols(part)
                continue
            for token in self._tokens(part):
                phones = self.dictionary.get(token)
                if phones:
                    symbols += _phone_symbols(phones)
                elif self.normalise:
                    symbols += [character for character in token if character not in (PAD, END)]
                else:
                    symbols += [_ESCAPED.get(character, character) for character in token]
        return symbols

    def _tokens(self, text: str) -> list[str]:
        """Split a text into the words to look up in the dictionary, and what lies between them."""
        if self.version == 1 or not self.dictionary:
            return _WORDS_OF_VERSION_1.split(text)
        tokens = []
        for run in re.split(r"(\s+)", text):
            for word in punctuation.split_off(run):
                tokens += self._known_parts(word)
        return tokens

    def _known_parts(self, word: str) -> list[str]:
        """Split a word that the dictionary lacks: at its marks, or else as its script allows."""
        if word in self.dictionary:
            return [word]
        for split in (punctuation.split_at_marks, scripts.split_words, scripts.tokens):
            parts = split(word)
            if len(parts) > 1:
                return [known for part in parts for known in self._known_parts(part)]
        return [word]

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


def _phone_symbols(phones: str) -> list[str]:
    return [f"@{phone}" for phone in phones.split()]


def is_spoken(symbol: str) -> bool:
    """Tell whether leaving the symbol out would change what is said."""
    is_phone = len(symbol) > 1
    return (
        is_phone or symbol in punctuation.SPOKEN_MARKS or unicodedata.category(symbol)[0] in "LNMS"
    )
