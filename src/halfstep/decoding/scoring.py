"""Word and character error rates.

Each character of a script without spaces counts as a word, since corpora differ in where they
put spaces there.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import kaldialign

from halfstep.data.text.scripts import tokens


class _Edits(NamedTuple):
    """The fewest edits that turn a reference into a hypothesis."""

    insertions: int
    deletions: int
    substitutions: int


def count_errors(pairs: Iterable[tuple[str, str]], by_characters: bool = False) -> Counter[str]:
    """Count the edits of (reference, hypothesis) pairs. Counts of shards add up exactly.

    With ``by_characters``, a space is no character.
    """
    counts: Counter[str] = Counter()
    for reference, hypothesis in pairs:
        words = tokens(reference)
        word_edits = _edits(words, tokens(hypothesis))
        characters = _characters(reference, by_characters)
        character_edits = _edits(characters, _characters(hypothesis, by_characters))
        counts.update(
            utterances=1,
            words=len(words),
            insertions=word_edits.insertions,
            deletions=word_edits.deletions,
            substitutions=word_edits.substitutions,
            characters=len(characters),
            character_errors=sum(character_edits),
        )
    return counts


def word_errors(reference: str, hypothesis: str) -> int:
    """Count the inserted, deleted and substituted words."""
    return sum(_edits(tokens(reference), tokens(hypothesis)))


def alignment(reference: str, hypothesis: str) -> list[tuple[str | None, str | None]]:
    """Pair the reference's words with the hypothesis's. ``None`` is opposite one that is alone."""
    if not reference:
        return [(None, word) for word in tokens(hypothesis)]
    gap = " "  # which no word can be
    pairs = kaldialign.align(tokens(reference), tokens(hypothesis), gap)
    return [(ref.strip() or None, hyp.strip() or None) for ref, hyp in pairs]


def error_rates(counts: Counter[str], by_characters: bool = False) -> dict[str, float]:
    """Return ``wer`` and ``cer`` in percent, with the counts behind them.

    With ``by_characters``, ``cer`` comes first, and the count ``characters`` marks it as the score.
    """
    kinds = ("insertions", "deletions", "substitutions")
    wer = 100 * sum(counts[kind] for kind in kinds) / max(counts["words"], 1)
    cer = 100 * counts["character_errors"] / max(counts["characters"], 1)
    totals = {name: counts[name] for name in ("utterances", "words", *kinds)}
    if by_characters:
        return {"cer": cer, "wer": wer, "characters": counts["characters"], **totals}
    return {"wer": wer, "cer": cer, **totals}


def _characters(text: str, by_characters: bool) -> list[str]:
    return list(text.replace(" ", "") if by_characters else text)


def _edits(reference: list[str], hypothesis: list[str]) -> _Edits:
    if not reference:
        return _Edits(insertions=len(hypothesis), deletions=0, substitutions=0)
    edits = kaldialign.edit_distance(reference, hypothesis)
    return _Edits(insertions=edits["ins"], deletions=edits["del"], substitutions=edits["sub"])
