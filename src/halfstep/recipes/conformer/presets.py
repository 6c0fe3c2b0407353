"""The Conformer's three sizes, and the defaults that follow from a corpus."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfstep.data.features.augment import Augment
from halfstep.data.text.normaliser import Case
from halfstep.data.text.units import Units
from halfstep.models.conformer import ConformerConfig
from halfstep.recipes.common.from_scratch import preset_name
from halfstep.recipes.common.options import PresetOptions
from halfstep.runtime.errors import UsageError

_MIN_EPOCHS = 10
# A tiny corpus gets small batches, down to this, so that an epoch has several steps.
_MIN_STEPS_PER_EPOCH = 8
_TINY_BATCH_SECONDS = 5

_CLOSED_VOCABULARY_WORDS = 400
_CLOSED_VOCABULARY_NOVELTY = 0.01
_WORDS_PER_SUBWORD = 200
_MAX_SUBWORDS = 500


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A model's size, with the training settings that suit it."""

    config: ConformerConfig
    augment: Augment
    uses_muon: bool
    """Whether the hidden matrices get Muon's orthogonal updates. If not, all get AdamW's."""
    lr: float
    batch_seconds_at_an_hour: float
    """The batch size for a corpus of one hour."""
    max_batch_seconds: float
    max_epochs: int
    audio_hours: float
    """How much audio a default run goes through, within its limits on epochs."""

    def batch_seconds(self, corpus_seconds: float) -> float:
        """Give the default batch size, which grows with the square root of the corpus."""
        seconds = self.batch_seconds_at_an_hour * math.sqrt(corpus_seconds / 3600)
        seconds = min(max(seconds, self.batch_seconds_at_an_hour / 2), self.max_batch_seconds)
        corpus_limit = max(corpus_seconds / _MIN_STEPS_PER_EPOCH, _TINY_BATCH_SECONDS)
        return float(round(min(seconds, corpus_limit)))

    def epochs(self, corpus_seconds: float) -> int:
        """Give the default number of epochs."""
        epochs = round(self.audio_hours * 3600 / corpus_seconds)
        return min(max(epochs, _MIN_EPOCHS), self.max_epochs)


PRESETS = {
    "tiny": Preset(
        config=ConformerConfig(
            bands=40, front_channels=8, width=32, layers=2, heads=2, hidden=64, kernel=7
        ),
        augment=Augment(),
        uses_muon=True,
        lr=5e-3,
        batch_seconds_at_an_hour=16,
        max_batch_seconds=60,
        max_epochs=30,
        audio_hours=2,
    ),
    "small": Preset(
        config=ConformerConfig(
            bands=40, front_channels=16, width=96, layers=4, hidden=256, kernel=15
        ),
        augment=Augment(),
        uses_muon=True,
        lr=3e-3,
        batch_seconds_at_an_hour=24,
        max_batch_seconds=200,
        max_epochs=100,
        audio_hours=20,
    ),
    "base": Preset(
        config=ConformerConfig(),
        augment=Augment(band_share=0.34, time_masks_per_100_frames=0.6, time_frames=40),
        uses_muon=False,
        lr=8e-4,
        batch_seconds_at_an_hour=100,
        max_batch_seconds=2000,
        max_epochs=100,
        audio_hours=30_000,
    ),
}


# Words that it has never heard, a model must spell from their sounds. Context cannot supply those
# that a mask hides, and the corpus is too varied to be learnt by heart.
SMALL_FOR_OPEN_VOCABULARY = replace(
    PRESETS["small"],
    augment=Augment(
        band_masks=1, band_share=0.08, time_masks_per_100_frames=0.3, stretch=0.05, warp=0.015
    ),
    lr=5e-3,
    batch_seconds_at_an_hour=17,
)


def preset_of(options: PresetOptions, has_open_vocabulary: bool = False) -> Preset:
    """Give the preset that ``--preset`` names."""
    name = preset_name(options)
    if name == "small" and has_open_vocabulary:
        return SMALL_FOR_OPEN_VOCABULARY
    return PRESETS[name]


def is_open_vocabulary(texts: Sequence[str]) -> bool:
    """Tell whether more texts like these would keep bringing new words."""
    word_counts = _word_counts(texts)
    # Good and Turing: the share of words seen once is the chance that the next one is new.
    seen_once = [word for word, count in word_counts.items() if count == 1]
    novelty = len(seen_once) / word_counts.total()
    return len(word_counts) > _CLOSED_VOCABULARY_WORDS or novelty >= _CLOSED_VOCABULARY_NOVELTY


def _word_counts(texts: Sequence[str]) -> Counter[str]:
    return Counter(word for text in texts for word in text.split())


def make_units(texts: Sequence[str], case: Case, units_flag: str | None) -> Units:
    """Make the output units that ``--units`` asks for, or else those that suit the texts."""
    if units_flag is None:
        return _default_units(texts, case)
    if units_flag in ("chars", "char", "characters"):
        return Units.characters(texts, case)
    if not units_flag.isdecimal():
        raise UsageError(f"--units must be 'chars' or a number of units, not '{units_flag}'.")
    return Units.subwords(texts, case, int(units_flag))


def _default_units(texts: Sequence[str], case: Case) -> Units:
    """Make whole words for a closed vocabulary, or else as many units as the text can teach."""
    word_counts = _word_counts(texts)
    characters = Units.characters(texts, case)

    if not is_open_vocabulary(texts):
        enough_for_every_word = characters.classes + sum(len(word) for word in word_counts)
        return Units.subwords(texts, case, enough_for_every_word)

    # A unit is learnt from its occurrences, so their number grows with the amount of text.
    subword_count = min(word_counts.total() // _WORDS_PER_SUBWORD, _MAX_SUBWORDS)
    if subword_count > 2 * characters.classes:
        return Units.subwords(texts, case, subword_count)
    return characters
