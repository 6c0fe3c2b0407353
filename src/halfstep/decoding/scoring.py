"""Word and character error rates."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import kaldialign


class _Edits(NamedTuple):
    """The fewest edits that turn a reference into a hypothesis."""

    insertions: int
    deletions: int
    substitutions: int


def count_errors(pairs: Iterable[tuple[str, str]]) -> Counter[str]:
    """Count the edits of (reference, hypothesis) pairs. Counts of shards add up exactly."""
    counts: Counter[str] = Counter()
    for reference, hypothesis in pairs:
        word_edits = _edits(reference.split(), hypothesis.split())
        character_edits = _edits(list(reference), list(hypothesis))
        counts.update(
            utterances=1,
            words=len(reference.split()),
            insertions=word_edits.insertions,
            deletions=word_edits.deletions,
            substitutions=word_edits.substitutions,
            characters=len(reference),
            character_errors=sum(character_edits),
        )
    return counts


def word_errors(reference: str, hypothesis: str) -> int:
    """Count the inserted, deleted and substituted words."""
    return sum(_edits(reference.split(), hypothesis.split()))


def alignment(reference: str, hypothesis: str) -> list[tuple[str | None, str | None]]:
    """Pair the reference's words with the hypothesis's. ``None`` is opposite one that is alone."""
    if not reference:
        return [(None, word) for word in hypothesis.split()]
    gap = " "  # which no word can be
    pairs = kaldialign.align(reference.split(), hypothesis.split(), gap)
    return [(ref.strip() or None, hyp.strip() or None) for ref, hyp in pairs]


def error_rates(counts: Counter[str]) -> dict[str, float]:
    """Return ``wer`` and ``cer`` in percent, with the counts behind them."""
    kinds = ("insertions", "deletions", "substitutions")
    errors = sum(counts[kind] for kind in kinds)
    return {
        "wer": 100 * errors / max(counts["words"], 1),
        "cer": 100 * counts["character_errors"] / max(counts["characters"], 1),
        **{name: counts[name] for name in ("utterances", "words", *kinds)},
    }


def _edits(reference: list[str], hypothesis: list[str]) -> _Edits:
    if not reference:
        return _Edits(insertions=len(hypothesis), deletions=0, substitutions=0)
    edits = kaldialign.edit_distance(reference, hypothesis)
    return _Edits(insertions=edits["ins"], deletions=edits["del"], substitutions=edits["sub"])
