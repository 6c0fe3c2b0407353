"""The Conformer's clips, with a graph of pronunciations in place of one row of labels."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from halfstep.data.text.lexicon import Lexicon
from halfstep.ops.mmi import Graphs
from halfstep.recipes.conformer import clips as conformer
from halfstep.recipes.mmi import graphs


@dataclass(frozen=True, kw_only=True)
class Clip(conformer.Clip):
    """Its ``labels`` are the quickest way to say it. The loss is divided by their number."""

    said: graphs.Said


@dataclass(frozen=True, kw_only=True)
class Batch(conformer.Batch):
    graphs: Graphs


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def with_words(clip: conformer.Clip, said: graphs.Said) -> Clip:
    return Clip(**_fields(clip), said=said)


def collate(clips: Sequence[Clip]) -> Batch:
    numerators = graphs.numerators([clip.said for clip in clips])
    return Batch(**_fields(conformer.collate(clips)), graphs=numerators)


@dataclass(frozen=True)
class _Quickest:
    """A lexicon as units, so that the Conformer's check of what can align applies."""

    lexicon: Lexicon

    def encode(self, text: str) -> list[int]:
        return graphs.quickest(self.lexicon.said(text))

    def missing(self, text: str) -> set[str]:
        return set()


class Clips(conformer.Clips):
    def pronounce(self, lexicon: Lexicon) -> dict[int, str]:
        """Say which texts cannot be aligned with their audio, and why."""
        self.lexicon = lexicon
        units: Any = _Quickest(lexicon)
        return self.label(units)

    def words(self) -> Counter[str]:
        return Counter(word for row in self.rows for word in self.texts[row].split())

    def unknown_words(self) -> Counter[str]:
        return Counter({w: count for w, count in self.words().items() if not self.lexicon.ways(w)})

    def __getitem__(self, index: int) -> Clip:
        return with_words(
            super().__getitem__(index), self.lexicon.said(self.texts[self.rows[index]])
        )
