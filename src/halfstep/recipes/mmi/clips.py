"""The Conformer's clips, with a graph of pronunciations in place of one row of labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from halfstep.data.batching.shaped_plan import Integers
from halfstep.data.text.lexicon import Lexicon
from halfstep.ops.mmi import Graphs
from halfstep.recipes.conformer import clips as conformer
from halfstep.recipes.mmi import graphs
from halfstep.recipes.mmi.graphs import Pronunciations
from halfstep.runtime.system.console import warn

_WORDS_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Clip(conformer.Clip):
    """One utterance. ``labels`` is its shortest pronunciation, whose length divides the loss."""

    pronunciations: Pronunciations


@dataclass(frozen=True, kw_only=True)
class Batch(conformer.Batch):
    """Padded clips, with their numerator graphs."""

    graphs: Graphs


def with_pronunciations(clip: conformer.Clip, pronunciations: Pronunciations) -> Clip:
    """Add the pronunciations of its words to a clip."""
    return Clip(**vars(clip), pronunciations=pronunciations)


def collate(clips: Sequence[Clip]) -> Batch:
    """Pad clips into a batch, and build their numerator graphs."""
    numerators = graphs.numerators([clip.pronunciations for clip in clips])
    return Batch(**vars(conformer.collate(clips)), graphs=numerators)


def _shortest_pronunciation(lexicon: Lexicon, text: str) -> list[int]:
    return graphs.shortest_pronunciation(lexicon.pronounce(text))


class Clips(conformer.Clips):
    """The data set for LF-MMI. Call ``pronounce`` before taking clips from it."""

    lexicon: Lexicon

    def pronounce(self, lexicon: Lexicon) -> None:
        """Label each clip with its shortest pronunciation, which decides whether it can align."""
        self.lexicon = lexicon
        self.texts = [lexicon.segment(text) for text in self.texts]
        self.label(partial(_shortest_pronunciation, lexicon))

    def word_counts(self) -> Counter[str]:
        """Count the words of the transcripts."""
        return Counter(word for text in self.texts_in_use for word in text.split())

    def unknown_word_counts(self) -> Counter[str]:
        """Count the words that the lexicon lacks."""
        counts = self.word_counts()
        return Counter(
            {word: counts[word] for word in counts if not self.lexicon.pronunciations(word)}
        )

    def say_unknown_words(self, consequence: str) -> None:
        """Name the most frequent words that the lexicon lacks, and what becomes of them."""
        unknown = self.unknown_word_counts()
        if not unknown:
            return
        shown = " ".join(word for word, _ in unknown.most_common(_WORDS_SHOWN))
        if len(unknown) > _WORDS_SHOWN:
            shown += " ..."
        warn(f"The lexicon lacks {len(unknown):,} word(s), {consequence}: {shown}")

    def example(self, index: int, choice: Integers | None) -> Clip:
        """Make the Conformer's clip, and add its pronunciations."""
        text = self.texts[self.rows[index]]
        return with_pronunciations(super().example(index, choice), self.lexicon.pronounce(text))
