"""The text front end of a Piper voice: its symbols, their ids, and how text becomes them."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from halfstep.data.text import piper_phonemes, sentences
from halfstep.data.text.normaliser import VERSION, require_version
from halfstep.data.text.symbols import Symbols

PAD = "_"
START = "^"
END = "$"
MARKS = (PAD, START, END)

_PHONEMES = (
    "_^$ !'(),-.:;?abcdefhijklmnopqrstuvwxyzæçðøħŋœǀǁǂǃɐɑɒɓɔɕɖɗɘəɚɛɜɞɟɠɡɢɣɤ"  # noqa: RUF001
    "ɥɦɧɨɪɫɬɭɮɯɰɱɲɳɴɵɶɸɹɺɻɽɾʀʁʂʃʄʈʉʊʋʌʍʎʏʐʑʒʔʕʘʙʛʜʝʟʡʢʲˈˌːˑ˞βθχᵻⱱ0123456789"
    '\u0327\u0303\u032a\u032f\u0329ʰˤε↓#"↑\u033a\u033bgʦX\u031d\u030aɝʷ'
)
"""The symbols of Piper's published voices, in the order of their ids."""
_LONGEST_SENTENCE = 1_000_000

Spelling = list[str]
"""A text's symbols, whether or not the voice has them."""


def encode(spelling: Iterable[str], ids: Mapping[str, Sequence[int]]) -> list[int]:
    """Give the ids of symbols between the start and end marks, with padding between any two."""
    encoded = [*ids[START], *ids[PAD]]
    for symbol in spelling:
        if symbol in ids:
            encoded += [*ids[symbol], *ids[PAD]]
    return [*encoded, *ids[END]]


@dataclass(frozen=True, kw_only=True)
class PiperSymbols:
    """Text goes through ``spell`` or ``sentences``, and then through ``encode``."""

    ids: dict[str, list[int]]
    """Piper's ``phoneme_id_map``."""
    language: str
    """espeak-ng's voice, or the language in which a voice of letters spells out numbers."""
    espeak: bool
    """Whether it reads phonemes, and not letters."""
    normalise: bool = True
    """Whether letters are put in lower case, and numbers spelled out."""
    version: int = VERSION
    """Of the rules for that."""
    replacements: dict[str, list[str]] = field(default_factory=dict)
    """Piper's ``phoneme_map``: phonemes that the voice knows by others."""
    clusters: tuple[list[str], ...] = ()
    """Piper's ``vowel_clusters``: runs of phonemes that are one symbol."""

    def __post_init__(self) -> None:
        require_version(self.version)

    @classmethod
    def of_phonemes(cls, voice: str) -> Self:
        """Make the front end that reads an espeak-ng voice's phonemes, with Piper's own ids."""
        ids = {symbol: [number] for number, symbol in enumerate(_PHONEMES)}
        return cls(ids=ids, language=voice, espeak=True)

    @classmethod
    def of_letters(cls, language: str, normalise: bool = True) -> Self:
        """Make a front end that reads letters. It has none until it is ``extended``."""
        ids = {symbol: [number] for number, symbol in enumerate(MARKS)}
        return cls(ids=ids, language=language, espeak=False, normalise=normalise)

    @property
    def size(self) -> int:
        """The rows that an embedding needs for these ids."""
        return 1 + max(number for numbers in self.ids.values() for number in numbers)

    @cached_property
    def rules(self) -> Symbols:
        """Those by which a voice of letters cleans text, which are the Tacotrons' too."""
        return Symbols(language=self.language, normalise=self.normalise, version=self.version)

    def spell(self, texts: Sequence[str]) -> list[Spelling]:
        """Give each text's symbols in one sequence, as a transcript is trained on."""
        if not self.espeak:
            return [self._letters(self.rules.clean(text)) for text in texts]
        phonemized = piper_phonemes.phonemize(texts, self.language)
        return [self._phonemes("".join(own_sentences)) for own_sentences in phonemized]

    def sentences(self, texts: Sequence[str]) -> list[Spelling]:
        """Give the symbols of all the texts' sentences, which are spoken one at a time."""
        if self.espeak:
            phonemized = piper_phonemes.phonemize(texts, self.language)
            return [self._phonemes(sentence) for own in phonemized for sentence in own]
        return [
            self._letters(sentence)
            for text in texts
            for sentence in sentences.sentences(self.rules.clean(text), _LONGEST_SENTENCE)
        ]

    def _letters(self, cleaned: str) -> Spelling:
        return list(unicodedata.normalize("NFD", cleaned))

    def _phonemes(self, ipa: str) -> Spelling:
        longest_first = sorted(map("".join, self.clusters), key=len, reverse=True)
        spelling = []
        start = 0
        while start < len(ipa):
            symbol = next((run for run in longest_first if ipa.startswith(run, start)), ipa[start])
            spelling += self.replacements.get(symbol, [symbol])
            start += len(symbol)
        return spelling

    def missing(self, spellings: Iterable[Spelling]) -> list[str]:
        """List the symbols of these texts that the voice lacks."""
        return sorted({symbol for spelling in spellings for symbol in spelling} - self.ids.keys())

    def extended(self, spellings: Iterable[Spelling]) -> Self:
        """Return a copy in which the missing symbols have the next ids."""
        missing = enumerate(self.missing(spellings), start=self.size)
        return replace(self, ids=self.ids | {symbol: [number] for number, symbol in missing})

    def encode(self, spelling: Spelling) -> list[int]:
        """Give the model's input. It leaves out what ``missing`` names."""
        return encode(spelling, self.ids)
