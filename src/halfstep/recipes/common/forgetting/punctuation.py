"""Scoring whether a recogniser still writes case and punctuation."""

import unicodedata
from collections.abc import Sequence

from halfstep.report.analysis import forgetting

_MARKS_INSIDE_WORDS = "'-\N{RIGHT SINGLE QUOTATION MARK}"


def punctuated_share(texts: Sequence[str]) -> dict[str, float]:
    """Give the score of the transcripts that have case and punctuation, in percent."""
    count = sum(1 for text in texts if is_punctuated(text))
    return {forgetting.PUNCTUATED: 100 * count / len(texts)}


def is_punctuated(text: str) -> bool:
    """Tell whether a text has a punctuation mark, and both cases if its script has them."""
    marks = [letter for letter in text if unicodedata.category(letter).startswith("P")]
    has_mark = any(mark not in _MARKS_INSIDE_WORDS for mark in marks)
    return has_mark and not text.islower() and not text.isupper()
