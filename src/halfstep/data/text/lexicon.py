"""How words are pronounced: by a lexicon's phones, or by their letters. Class 0 is CTC's blank."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from halfstep.data.text import scripts
from halfstep.data.text.normaliser import Normaliser
from halfstep.data.text.pronouncing import entries
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import warn

SILENCE = 1
"""The class of the optional pause between words."""
NOISE = 2
"""The class of a word that the lexicon lacks."""
MAX_PHONES = 1000
"""LF-MMI's denominator matrix grows with the square of this."""

Pronunciation = tuple[int, ...]
"""One pronunciation of a word, as classes."""
Entries = Mapping[str, Sequence[tuple[str, ...]]]
"""Each word's pronunciations, as phones."""

_RESERVED = ("SIL", "SPN")
_MARKER = re.compile(r"<.*>|\[.*\]|\+\+.*\+\+|!sil", re.IGNORECASE)
_USUAL_PLACES = ("etc/*.dic", "*lexicon*.txt", "lexicon.tsv", "*.dict", "*/local/dict*/lexicon.txt")
_KALDI_PLACE = "../local/dict*/lexicon.txt"


def find_lexicon(corpora: Iterable[Path]) -> Path | None:
    """Find the lexicon that comes with one of the corpora, if any does."""
    for corpus in corpora:
        folder = corpus if corpus.is_dir() else corpus.parent
        patterns = list(_USUAL_PLACES)
        if (folder / "wav.scp").exists():
            patterns.append(_KALDI_PLACE)
        for pattern in patterns:
            paths = [path for path in folder.glob(pattern) if not path.name.startswith(".")]
            if paths:
                return min(paths)
    return None


def read(path: Path, normaliser: Normaliser, encoding: str | None = None) -> Entries:
    """Read each word, normalised as transcripts are, with its different pronunciations."""
    if not path.is_file():
        raise UsageError(f"The lexicon {path} is not a file. Give --lexicon one, or 'letters'.")
    pronunciations: dict[str, list[tuple[str, ...]]] = {}
    for written, phones in entries(path, encoding):
        if normaliser.version == 1:
            # Its models took the York of "New York" for a phone, and no phone that is a digit.
            written, *fields = *written.split(), *phones
            phones = tuple(phone for phone in fields if not phone.isdecimal())
        if not phones or _MARKER.fullmatch(written):
            continue
        word = normaliser(written)
        if not word or " " in word:
            continue
        known = pronunciations.setdefault(word, [])
        if phones not in known:
            known.append(phones)
    if not pronunciations:
        raise UsageError(f"{path} is not a lexicon. A line is a word and its phones.")
    return pronunciations


@dataclass(frozen=True)
class Lexicon:
    """A model's phone set, and how words are pronounced in it."""

    phones: tuple[str, ...]
    """Class ``i + 1`` is ``phones[i]``."""
    normaliser: Normaliser
    """That of the entries' words, and of the transcripts."""
    entries: Entries | None = None
    """Without them, a word's phones are its letters."""

    @classmethod
    def of(cls, entries: Entries | None, texts: Sequence[str], normaliser: Normaliser) -> Self:
        """Make a lexicon with the phones of the entries, or else with the letters of ``texts``."""
        if entries:
            phones: set[str] = set()
            for pronunciations in entries.values():
                phones.update(*pronunciations)
        else:
            phones = set("".join(texts)) - {" "}
        if len(phones) > MAX_PHONES:
            kind = "phones" if entries else "letters"
            raise UsageError(
                f"There are {len(phones):,} different {kind}, over the "
                f"limit of {MAX_PHONES:,}. Give --lexicon a file in which a line is a word and its "
                "phones, with spaces between them."
            )
        return cls((*_RESERVED, *sorted(phones - set(_RESERVED))), normaliser, entries)

    def with_letters_of(self, texts: Sequence[str]) -> Self:
        """Add the letters of ``texts`` after the others, if a word's phones are its letters."""
        if self.entries:
            return self
        letters = self.of(None, texts, self.normaliser).phones
        new = [letter for letter in letters if letter not in self.phones]
        return replace(self, phones=(*self.phones, *new))

    def with_entries(self, entries: Entries, source: Path) -> Self:
        """Take the words of the lexicon file ``source``, as far as these phones can spell them."""
        phones = set(self.phones)
        kept = {}
        for word, pronunciations in entries.items():
            usable = [each for each in pronunciations if phones.issuperset(each)]
            if usable:
                kept[word] = usable
        dropped = sorted(entries.keys() - kept.keys())
        if dropped:
            example = dropped[0]
            problem = (
                f"{len(dropped):,} word(s) of {source} have phones that the model lacks, such as "
                f"{example} ({' '.join(entries[example][0])})."
            )
            if len(dropped) > len(kept):
                raise UsageError(f"{problem} Its phones are: {' '.join(self.phones)}")
            warn(f"{problem} They are left out.")
        return type(self)(self.phones, self.normaliser, kept)

    @property
    def classes(self) -> int:
        """The number of the model's outputs: the phones and the blank."""
        return len(self.phones) + 1

    @cached_property
    def _class_of(self) -> dict[str, int]:
        return {phone: number for number, phone in enumerate(self.phones, 1)}

    def pronunciations(self, word: str) -> list[Pronunciation]:
        """Return the word's pronunciations as classes. There are none if it is unknown."""
        if self.entries is not None:
            pronunciations = self.entries.get(word, ())
        elif all(letter in self._class_of for letter in word):
            pronunciations = [tuple(word)]
        else:
            return []
        return [tuple(self._class_of[phone] for phone in phones) for phones in pronunciations]

    def segment(self, text: str) -> str:
        """Put spaces between the words of a script that has none, unless they are known as one."""
        if self.normaliser.version == 1 or not scripts.has_unspaced(text):
            return text
        words = []
        for run in text.split():
            for word in [run] if self._has_entry(run) else scripts.split_words(run):
                is_whole = self.entries is None or self._has_entry(word)
                words += [word] if is_whole else scripts.tokens(word)
        return " ".join(words)

    def _has_entry(self, word: str) -> bool:
        return word in (self.entries or ())

    def pronounce(self, text: str) -> list[list[Pronunciation]]:
        """Return the pronunciations of each word of normalised text. An unknown one is noise."""
        return [self.pronunciations(word) or [(NOISE,)] for word in text.split()]
