"""The three sizes, and the defaults that follow from a corpus."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from halfstep.data.features.augment import Augment
from halfstep.data.text.units import Case, Units
from halfstep.models.conformer import ConformerConfig
from halfstep.runtime.errors import UsageError

_CLOSED_VOCABULARY_WORDS = 400


@dataclass(frozen=True)
class Preset:
    shape: ConformerConfig
    augment: Augment
    muon: bool
    lr: float
    batch_seconds_at_an_hour: float
    max_batch_seconds: float
    max_epochs: int
    audio_hours: float
    """How much audio a default run goes through, within its limits on epochs."""

    def batch_seconds(self, corpus_seconds: float) -> float:
        """Larger for more audio, by its square root, but several steps to an epoch."""
        grown = self.batch_seconds_at_an_hour * math.sqrt(corpus_seconds / 3600)
        bounded = min(max(grown, self.batch_seconds_at_an_hour / 2), self.max_batch_seconds)
        return float(round(min(bounded, max(corpus_seconds / 8, 5))))

    def epochs(self, corpus_seconds: float) -> int:
        return min(max(round(self.audio_hours * 3600 / corpus_seconds), 10), self.max_epochs)


PRESETS = {
    "tiny": Preset(
        ConformerConfig(
            bands=40, front_channels=8, width=32, layers=2, heads=2, hidden=64, kernel=7
        ),
        Augment(),
        muon=True,
        lr=5e-3,
        batch_seconds_at_an_hour=16,
        max_batch_seconds=60,
        max_epochs=30,
        audio_hours=2,
    ),
    "small": Preset(
        ConformerConfig(bands=40, front_channels=16, width=96, layers=4, hidden=256, kernel=15),
        Augment(),
        muon=True,
        lr=3e-3,
        batch_seconds_at_an_hour=24,
        max_batch_seconds=200,
        max_epochs=100,
        audio_hours=20,
    ),
    "base": Preset(
        ConformerConfig(),
        Augment(band_share=0.34, time_masks_per_100_frames=0.6, time_frames=40),
        muon=False,
        lr=8e-4,
        batch_seconds_at_an_hour=100,
        max_batch_seconds=2000,
        max_epochs=100,
        audio_hours=30_000,
    ),
}


def make_units(texts: Sequence[str], case: Case, asked: str | None) -> Units:
    """Unless asked otherwise: whole words for a closed vocabulary, else what the text can teach.

    A unit is learnt from its occurrences, so their number grows with the amount of text.
    """
    if asked in ("chars", "char", "characters"):
        return Units.characters(texts, case)
    if asked is not None:
        if not asked.isdecimal():
            raise UsageError(f"--units must be 'chars' or a number of units, not '{asked}'.")
        return Units.subwords(texts, case, int(asked))
    words = Counter(word for text in texts for word in text.split())
    characters = Units.characters(texts, case)
    # Good and Turing: the share of words seen once is the chance that the next one is new.
    novelty = sum(count == 1 for count in words.values()) / words.total()
    if len(words) <= _CLOSED_VOCABULARY_WORDS and novelty < 0.01:
        return Units.subwords(texts, case, characters.classes + sum(map(len, words)))
    count = min(words.total() // 200, 500)
    return Units.subwords(texts, case, count) if count > 2 * characters.classes else characters
