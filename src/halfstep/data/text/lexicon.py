"""How words are said: by a lexicon's phones, or by their letters. Class 0 is CTC's blank."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from halfstep.data.text.pronouncing import entries
from halfstep.data.text.units import Case, normalise
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

SILENCE, NOISE = 1, 2
"""The classes of the optional pause between words, and of a word that the lexicon lacks."""
MAX_PHONES = 1000
"""The denominator's matrix grows with the square of this."""

Way = tuple[int, ...]
Entries = Mapping[str, Sequence[tuple[str, ...]]]

_RESERVED = ("SIL", "SPN")
_MARKER = re.compile(r"<.*>|\[.*\]|\+\+.*\+\+|!sil", re.IGNORECASE)
_USUAL_PLACES = ("etc/*.dic", "*lexicon*.txt", "lexicon.tsv", "*.dict", "*/local/dict*/lexicon.txt")
_KALDI_PLACE = "../local/dict*/lexicon.txt"


def beside(corpora: Iterable[Path]) -> Path | None:
    """The lexicon that comes with a corpus, if one does."""
    for corpus in corpora:
        folder = corpus if corpus.is_dir() else corpus.parent
        for place in (*_USUAL_PLACES, *[_KALDI_PLACE] * (folder / "wav.scp").exists()):
            if found := sorted(p for p in folder.glob(place) if not p.name.startswith(".")):
                return found[0]
    return None


def read(path: Path, case: Case, encoding: str | None = None) -> Entries:
    """Each word, normalised as transcripts are, with its different pronunciations."""
    if not path.is_file():
        raise UsageError(f"The lexicon {path} is not a file. Give --lexicon one, or 'letters'.")
    found: dict[str, list[tuple[str, ...]]] = {}
    for written, phones in entries(path, encoding):
        word = "" if _MARKER.fullmatch(written) else normalise(written, case)
        if phones and word and " " not in word and phones not in found.setdefault(word, []):
            found[word].append(phones)
    if not found:
        raise UsageError(f"{path} is no lexicon. A line is a word and its phones.")
    return found


@dataclass(frozen=True)
class Lexicon:
    phones: tuple[str, ...]
    """Class ``i + 1`` is ``phones[i]``."""
    case: Case
    entries: Entries | None = None
    """Without them, a word's phones are its letters."""

    @classmethod
    def of(cls, found: Entries | None, texts: Sequence[str], case: Case) -> Self:
        used = set("".join(texts)) - {" "}
        if found:
            used = {phone for ways in found.values() for way in ways for phone in way}
        if len(used) > MAX_PHONES:
            raise UsageError(
                f"There are {len(used):,} different {'phones' if found else 'letters'}, over the "
                f"limit of {MAX_PHONES:,}. Give --lexicon a file in which a line is a word and its "
                "phones, with spaces between them."
            )
        return cls((*_RESERVED, *sorted(used - set(_RESERVED))), case, found)

    def with_entries(self, found: Entries, source: Path) -> Self:
        """Another lexicon's words, as far as these phones can say them."""
        known = set(self.phones)
        sayable = {word: [w for w in ways if known.issuperset(w)] for word, ways in found.items()}
        kept = {word: ways for word, ways in sayable.items() if ways}
        if lost := sorted(found.keys() - kept.keys()):
            problem = (
                f"{len(lost):,} word(s) of {source} have phones that the model lacks, such as "
                f"{lost[0]} ({' '.join(found[lost[0]][0])})."
            )
            if len(lost) > len(kept):
                raise UsageError(f"{problem} Its phones are: {' '.join(self.phones)}")
            say(f"{problem} They are left out.")
        return type(self)(self.phones, self.case, kept)

    @property
    def classes(self) -> int:
        return len(self.phones) + 1

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {phone: number for number, phone in enumerate(self.phones, 1)}

    def ways(self, word: str) -> list[Way]:
        """The word's pronunciations as classes. There are none if it is unknown."""
        if self.entries is None:
            said = [tuple(word)] if all(letter in self._numbers for letter in word) else []
        else:
            said = list(self.entries.get(word, ()))
        return [tuple(self._numbers[phone] for phone in way) for way in said]

    def said(self, text: str) -> list[list[Way]]:
        """The ways of each word of a normalised text, with noise for an unknown one."""
        return [self.ways(word) or [(NOISE,)] for word in text.split()]
