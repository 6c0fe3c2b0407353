"""Comparing what a fine-tuned recogniser can still do with what its starting model could."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

GENERAL_WER = "general_wer"
PUNCTUATED = "general_punctuated"
LONG_WER = "long_wer"
TIMESTAMP_ERROR = "timestamp_error"
SILENCE_WORDS = "silence_words"

OF_GENERAL_SPEECH = (GENERAL_WER, PUNCTUATED)

PENALTY = "forgetting_penalty"
"""The part of a validation's objective that is owed to what was lost."""

_MAX_PENALTY_OF_A_MEASURE = 25.0
"""A decoder that is caught in a loop makes any number of errors, which say nothing more."""


@dataclass(frozen=True, kw_only=True)
class Measure:
    """One validation score of the check for forgetting."""

    label: str
    template: str
    """Formats a value."""
    tolerance: float
    """The change for the worse that may be chance, on a few minutes of speech."""
    weight: float
    """The points of validation WER that one unit beyond the tolerance is worth."""
    higher_is_better: bool = False
    useless_from: float = math.inf
    """A starting model with this score had nothing to lose."""


MEASURES = {
    GENERAL_WER: Measure(
        label="WER on general speech", template="{:.1f}%", tolerance=2, weight=1, useless_from=70
    ),
    PUNCTUATED: Measure(
        label="clips with case and punctuation",
        template="{:.0f}%",
        tolerance=15,
        weight=0.1,
        higher_is_better=True,
    ),
    LONG_WER: Measure(
        label="WER on a long recording",
        template="{:.1f}%",
        tolerance=5,
        weight=0.25,
        useless_from=70,
    ),
    TIMESTAMP_ERROR: Measure(
        label="error of timestamps", template="{:.2f} s", tolerance=0.4, weight=2
    ),
    SILENCE_WORDS: Measure(
        label="words written for silence and noise", template="{:.0f}", tolerance=3, weight=0.1
    ),
}
"""By the key of the score."""


class Comparison(NamedTuple):
    """A score before training and after it."""

    key: str
    before: float
    after: float

    @property
    def label(self) -> str:
        """What is measured, in words."""
        return MEASURES[self.key].label

    @property
    def before_text(self) -> str:
        """The starting model's score, with its unit."""
        return MEASURES[self.key].template.format(self.before)

    @property
    def after_text(self) -> str:
        """The trained model's score, with its unit."""
        return MEASURES[self.key].template.format(self.after)

    @property
    def had_nothing_to_lose(self) -> bool:
        """Whether the starting model could not do this either."""
        return self.before >= MEASURES[self.key].useless_from

    @property
    def loss(self) -> float:
        """How much worse the score is than the tolerance allows, or 0."""
        measure = MEASURES[self.key]
        if self.had_nothing_to_lose:
            return 0.0
        change = self.before - self.after if measure.higher_is_better else self.after - self.before
        return max(change - measure.tolerance, 0.0)

    def __str__(self) -> str:
        return f"the {self.label} went from {self.before_text} to {self.after_text}"


def comparisons(before: Mapping[str, float], after: Mapping[str, float]) -> list[Comparison]:
    """Pair the scores of the check that both validations have."""
    rows = []
    for key in MEASURES:
        row = Comparison(key, before.get(key, math.nan), after.get(key, math.nan))
        if math.isfinite(row.before) and math.isfinite(row.after):
            rows.append(row)
    return rows


def losses(before: Mapping[str, float], after: Mapping[str, float]) -> list[Comparison]:
    """Give the scores that have got worse by more than their tolerance."""
    return [row for row in comparisons(before, after) if row.loss]


def penalty(
    before: Mapping[str, float], after: Mapping[str, float], protected: Collection[str]
) -> float:
    """Give what the losses in the ``protected`` scores are worth, in points of validation WER."""
    total = 0.0
    for row in losses(before, after):
        if row.key in protected:
            total += min(MEASURES[row.key].weight * row.loss, _MAX_PENALTY_OF_A_MEASURE)
    return total
