"""What every layout is read into."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from halfstep.data.audio.source import Source
from halfstep.runtime.system.console import say

_SPLIT_WORDS = {
    "test": ("test", "eval"),
    "dev": ("dev", "val"),
    "train": ("train",),
}
_PROBLEMS_SHOWN = 20


@dataclass(frozen=True, slots=True)
class Utterance:
    id: str
    audio: Source
    text: str
    """As written in the corpus."""
    speaker: str | None = None
    split: str | None = None
    """As the corpus names it, such as ``test-other``."""


@dataclass(frozen=True)
class Problem:
    """A file or a line that was left out."""

    id: str
    cause: str
    split: str | None = None


@dataclass
class Corpus:
    utterances: list[Utterance] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def add(self, other: "Corpus") -> None:
        self.utterances += other.utterances
        self.problems += other.problems

    def take(self, found: Utterance | str, where: str, split: str | None = None) -> None:
        """Add an utterance, or the reason why the line at ``where`` gives none."""
        if isinstance(found, Utterance):
            self.utterances.append(found)
        else:
            self.problems.append(Problem(where, found, split))

    def as_split(self, split: str | None) -> "Corpus":
        """With ``split`` for whatever names none of its own."""
        return Corpus(
            [u if u.split else replace(u, split=split) for u in self.utterances],
            [p if p.split else replace(p, split=split) for p in self.problems],
        )

    @property
    def splits(self) -> list[str]:
        return sorted({u.split for u in self.utterances if u.split})

    def select(self, split: str | None) -> "Corpus":
        """A split by its own name, or all of a kind: ``test`` takes ``test-clean`` and the like."""

        def wanted(name: str | None) -> bool:
            return name == split or (split is not None and kind_of(name) == split)

        return Corpus(
            [u for u in self.utterances if wanted(u.split)],
            [p for p in self.problems if wanted(p.split)],
        )


def joined(parts: Iterable[Corpus]) -> Corpus:
    whole = Corpus()
    for part in parts:
        whole.add(part)
    return whole


def kind_of(name: str | None) -> str | None:
    """``train``, ``dev`` or ``test`` for a name such as ``an4_test`` or ``validation``."""
    words = "".join(c if c.isalpha() else " " for c in (name or "").lower()).split()
    endings = ("", "s", "ing", "id", "idation", "uation", "el", "elopment", "set")
    for word in reversed(words):
        for kind, stems in _SPLIT_WORDS.items():
            if any(word == stem + ending for stem in stems for ending in endings):
                return kind
    return None


def hold_out(utterances: Sequence[Utterance]) -> tuple[list[Utterance], list[Utterance]]:
    """Training and development sets: 5% is held out, at most 1,000, by speaker if there are many.

    The choice rests on hashes, not on the seed or the order, so all runs on a corpus share it.
    """

    def rank(name: str) -> bytes:
        return hashlib.sha256(name.encode(errors="replace")).digest()

    wanted = min(max(len(utterances) // 20, len(utterances) > 1), 1000)
    sizes = Counter(u.speaker for u in utterances if u.speaker)
    speakers: set[str | None] = set()
    total = 0
    for speaker in sorted(sizes, key=rank) if len(sizes) >= 20 else ():
        if total < wanted and total + sizes[speaker] <= 1.5 * wanted:
            speakers.add(speaker)
            total += sizes[speaker]
    if speakers and total >= wanted / 2:
        held = {i for i, u in enumerate(utterances) if u.speaker in speakers}
    else:
        held = set(sorted(range(len(utterances)), key=lambda i: rank(utterances[i].id))[:wanted])
    return (
        [u for i, u in enumerate(utterances) if i not in held],
        [u for i, u in enumerate(utterances) if i in held],
    )


def say_problems(problems: Iterable[Problem], rest: str) -> None:
    """Name the first problems and count them all. ``rest`` says where the others are listed."""
    listed = list(problems)
    for problem in listed[:_PROBLEMS_SHOWN]:
        say(f"Left out {problem.id}: {problem.cause}.")
    if listed:
        say(f"Left out {len(listed)} in all.{f' {rest}' if len(listed) > _PROBLEMS_SHOWN else ''}")
