"""Word and character error rates."""

from collections import Counter
from collections.abc import Iterable

import kaldialign


def count_errors(pairs: Iterable[tuple[str, str]]) -> Counter[str]:
    """Edit counts of (reference, hypothesis) pairs. Counts of separate shards add up exactly."""
    counts: Counter[str] = Counter()
    for reference, hypothesis in pairs:
        words = _edits(reference.split(), hypothesis.split())
        counts.update(
            utterances=1,
            words=len(reference.split()),
            insertions=words["ins"],
            deletions=words["del"],
            substitutions=words["sub"],
            characters=len(reference),
            character_errors=sum(_edits(list(reference), list(hypothesis)).values()),
        )
    return counts


def word_errors(reference: str, hypothesis: str) -> int:
    return sum(_edits(reference.split(), hypothesis.split()).values())


def alignment(reference: str, hypothesis: str) -> list[tuple[str | None, str | None]]:
    """Pairs of a reference's and a hypothesis's words, with ``None`` opposite one that is alone."""
    if not reference:
        return [(None, word) for word in hypothesis.split()]
    pairs = kaldialign.align(reference.split(), hypothesis.split(), " ")
    return [(said.strip() or None, heard.strip() or None) for said, heard in pairs]


def _edits(reference: list[str], hypothesis: list[str]) -> dict[str, int]:
    if not reference:
        return {"ins": len(hypothesis), "del": 0, "sub": 0}
    found = kaldialign.edit_distance(reference, hypothesis)
    return {kind: found[kind] for kind in ("ins", "del", "sub")}


def error_rates(counts: Counter[str]) -> dict[str, float]:
    """``wer`` and ``cer`` in percent, with the counts behind them."""
    kinds = ("insertions", "deletions", "substitutions")
    return {
        "wer": 100 * sum(counts[kind] for kind in kinds) / max(counts["words"], 1),
        "cer": 100 * counts["character_errors"] / max(counts["characters"], 1),
        **{name: counts[name] for name in ("utterances", "words", *kinds)},
    }
